#pragma once

#include <cstdint>

#include "moekit/format.h"
#include "moekit/weights.h"

// The geometry of each format's tensors.
namespace moekit {

// Of the matrices that a Projection stands for.
struct MatrixShape {
  std::int64_t experts = 0;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
};

// The last dimension of weights in Packing::plain.
constexpr std::int64_t stored_columns(Format format, std::int64_t inputs) {
  return is_four_bit(format) ? (inputs + 1) / 2 : inputs;
}

// What `quantize` makes by default. Only fp8, int8 and int4 may have another grid.
ScaleGrid usual_grid(Format format);
// Likewise. Only int8 and int4 may have another type.
DType usual_scale_type(Format format);

// The experts first … first + count − 1.
Projection slice_experts(const Projection& projection, std::int64_t first, std::int64_t count);
ExpertWeights slice_experts(const ExpertWeights& weights, std::int64_t first, std::int64_t count);

}  // namespace moekit
