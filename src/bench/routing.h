#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/random.h"
#include "bench/shape.h"
#include "bench/trace.h"

namespace moekit::bench {

// How tokens choose their experts, as a user asks for it. A parameter implies the kind that it belongs to.
struct RoutingRequest {
  std::optional<std::string> kind{};
  std::optional<double> hot{};
  std::optional<double> zipf{};
  std::optional<std::string> trace{};
  std::optional<std::int64_t> trace_layer{};
  // In each routing, the EP shard with the most work trades places with the first.
  bool busiest_shard = false;
};

// The `index`-th of the `count` routings of a replay.
struct RoutingPlace {
  std::int64_t tokens = 0;
  std::uint64_t seed = 0;
  int index = 0;
  int count = 1;
};

class RoutingPattern {
 public:
  // Uniform.
  RoutingPattern() = default;
  // Reads any trace. Throws InvalidInput if the request contradicts itself.
  explicit RoutingPattern(RoutingRequest request);

  // Its kind is set, and so is that kind's parameter.
  [[nodiscard]] const RoutingRequest& request() const { return request_; }
  [[nodiscard]] std::string describe() const;
  // Throws InvalidInput if the trace is of another layer.
  void require_fit(const Shape& shape) const;
  [[nodiscard]] RandomRouting draw(const Shape& shape, const RoutingPlace& place) const;

 private:
  [[nodiscard]] RandomRouting replay(const RoutingPlace& place) const;

  RoutingRequest request_{.kind = "uniform"};
  std::shared_ptr<const std::vector<TracedLayer>> layers_;
};

}  // namespace moekit::bench
