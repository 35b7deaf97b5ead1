#pragma once

#include "cpu/target.h"
#include "moekit/format.h"

namespace moekit::cpu {

// The vector steps of InputReader. Each `float*` is aligned to 64 bytes, and has zeros from `count` to the
// end of that vector.
struct InputKernels {
  void (*widen)(const void* row, DType type, std::int64_t first, int count, float* to);
  // values = values·factors, rounded to `type`
  void (*multiply_and_round)(float* values, int count, const float* factors, DType type);
  float (*largest_magnitude)(const float* values, int count);
  // Replaces each value by the nearest that the format can hold at this scale.
  void (*quantize)(float* values, int count, InputFormat format, float scale);
};

const InputKernels& input_kernels(Target target);

}  // namespace moekit::cpu
