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

inline constexpr int kTensorsOfExperts = 21;

// Calls `action` on every tensor of an ExpertWeights, given or not. The first dimension of each is the
// expert.
template <typename Weights, typename Action>
void for_each_tensor(Weights& weights, const Action& action) {
  for (auto* part : {&weights.gate, &weights.up, &weights.down}) {
    for (auto* tensor :
         {&part->weight, &part->bias, &part->scales, &part->zero_points, &part->global_scales}) {
      action(*tensor);
    }
  }
  for (auto* part : {&weights.gate_up_input, &weights.down_input}) {
    for (auto* tensor : {&part->order, &part->pre_scale, &part->scale}) action(*tensor);
  }
}

// The experts first … first + count − 1.
ExpertWeights slice_experts(const ExpertWeights& weights, std::int64_t first, std::int64_t count);

}  // namespace moekit
