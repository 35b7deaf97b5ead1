#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/environment.h"
#include "bench/result.h"
#include "bench/schedule.h"
#include "bench/shape.h"
#include "moekit/plan.h"

namespace moekit::bench {

// In a list of tactics: the plan's own choice, and each tactic of the device.
inline constexpr std::string_view kAutoTactic = "auto";
inline constexpr std::string_view kAllTactics = "all";

struct Method {
  std::int64_t seed = 0;
  // See RoutingDraw.
  double hot_share = 0;
  double duration_ms = 100;
  std::int64_t checked_rows = 3;
  // 0 takes OpenMP's default.
  std::int64_t threads = 0;
};

struct Request {
  Shape shape;
  Device device{};
  std::vector<std::int64_t> tokens{};
  // Each is a tactic, a back end, kAutoTactic or kAllTactics.
  std::vector<std::string> tactics{};
  Method method{};
};

// Times each tactic at each token count, on one set of weights.
class Benchmark {
 public:
  // Throws on a request that is invalid or does not fit the device's memory, before any work.
  explicit Benchmark(Request request);

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] const Hardware& hardware() const { return hardware_; }
  [[nodiscard]] std::size_t result_count() const { return schedules_.size() * candidates_.size(); }

  // Hands over each result as soon as it is known.
  void run(const std::function<void(const Result&)>& on_result) const;

 private:
  struct Candidate {
    std::string tactic;
    // Either a plan, or why there is none.
    std::optional<Plan> plan{};
    std::string refusal{};
  };

  void add_candidate(const std::string& tactic);
  void require_memory(int copies) const;

  Request request_;
  Hardware hardware_;
  std::vector<Candidate> candidates_;
  std::vector<Schedule> schedules_;
  int copies_ = 1;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace moekit::bench
