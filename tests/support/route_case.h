#pragma once

#include <cstdint>
#include <string>

#include "moekit/routing.h"
#include "support/tensor.h"

namespace moekit::test {

// One call of `route` on normal logits.
struct RouteCase {
  Routing routing{};
  int experts = 0;
  std::int64_t tokens = 19;
  bool selection_bias = false;
  bool expert_scale = false;
  DType float_type = DType::fp32;
  DType id_type = DType::int32;
  // Stores the logits as [experts, tokens].
  bool transposed = false;
  std::uint64_t seed = 1;
  Fence fence = Fence::guard_bytes;
};

// Says how the device's answer differs from plain_route's, or returns an empty string.
std::string fault_in_route(Device device, const RouteCase& setup);

// Row `index` of a row-major matrix.
inline std::vector<double> row_of(const std::vector<double>& matrix, std::int64_t index, std::int64_t width) {
  return {matrix.begin() + index * width, matrix.begin() + (index + 1) * width};
}

}  // namespace moekit::test
