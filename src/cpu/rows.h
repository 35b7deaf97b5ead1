#pragma once

#include "cpu/target.h"
#include "moekit/activation.h"
#include "moekit/tensor.h"

namespace moekit::cpu {

// The element-wise steps around a product. Each `float*` is a row of sums: aligned to 64 bytes, and usable up
// to the next multiple of kSumsPadding. Other rows are touched for exactly `count` elements.
struct RowKernels {
  // sums *= factor
  void (*scale)(float* sums, int count, float factor);
  // sums += factor·row
  void (*add)(float* sums, int count, float factor, const void* row, DType type);
  // Rounds to nearest, ties to even.
  void (*store)(const float* sums, int count, void* row, DType type);
  // Takes `count` pairs apart. `even` may be `pairs`.
  void (*split_pairs)(const float* pairs, int count, float* even, float* odd);
  // up = activation(gate, up). The gate is read only if the activation has one.
  void (*activate)(const Activation& activation, const float* gate, float* up, int count);
};

const RowKernels& row_kernels(Target target);

}  // namespace moekit::cpu
