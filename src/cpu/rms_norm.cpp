#include "cpu/rms_norm.h"

#include <cmath>

#include "cpu/tasks.h"
#include "layer/scalar.h"

namespace moekit::cpu {

void rms_norm(const RmsNorm& norm, const Execution& execution) {
  constexpr std::int64_t kElementsWorthThreads = 16384;
  const std::int64_t width = norm.x.shape[1];
#pragma omp parallel for num_threads(thread_count(execution)) if (norm.x.elements() > kElementsWorthThreads)
  for (std::int64_t token = 0; token < norm.x.shape[0]; ++token) {
    const auto input = [&](std::int64_t column) {
      return load_float(norm.x.data, norm.x.dtype, token * norm.x.strides[0] + column);
    };
    // One running sum in fp32 would drift over a wide row.
    double squares = 0;
    for (std::int64_t column = 0; column < width; ++column) {
      const double value = input(column);
      squares += value * value;
    }
    const float factor = norm.scale / std::sqrt(static_cast<float>(squares / width) + norm.epsilon);
    for (std::int64_t column = 0; column < width; ++column) {
      const float weight = load_float(norm.weight.data, norm.weight.dtype, column * norm.weight.strides[0]);
      store_float(norm.y.data, norm.y.dtype, token * norm.y.strides[0] + column,
                  input(column) * factor * weight);
    }
  }
}

}  // namespace moekit::cpu
