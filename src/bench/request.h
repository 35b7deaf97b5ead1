#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/comm.h"
#include "bench/routing.h"
#include "bench/search.h"

namespace moekit::bench {

struct Method {
  std::int64_t seed = 0;
  RoutingPattern routing{};
  double duration_ms = 100;
  std::int64_t checked_rows = 3;
  // 0 takes OpenMP's default.
  std::int64_t threads = 0;
  bool eager = false;
  bool stages = true;
  bool batch_invariant = false;
  // For one row. By default it grows with the row's work.
  std::optional<double> timeout_s{};
};

struct Request {
  ShapeRequest shape{};
  // By default the best.
  std::optional<Device> device{};
  std::vector<std::int64_t> tokens{};
  // Each is a tactic, a back end, kAutoTactic or kAllTactics.
  std::vector<std::string> tactics{};
  Search search{};
  Method method{};
  bool measures_ceilings = true;
  // An earlier run on the same hardware, whose ceilings need no measuring.
  std::optional<Run> ceilings_from{};
  CommRequest comm{};

  [[nodiscard]] bool exchanges_tokens() const {
    return search.comm || !comm.names.empty() || comm.has_link();
  }
};

// Throws InvalidInput if a token count or a setting of the method is out of range.
void validate(const Request& request);

// A run with no rows yet.
Run describe_run(const Shape& shape, const Hardware& hardware, const Method& method);

}  // namespace moekit::bench
