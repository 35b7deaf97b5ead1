#pragma once

#include "cuda/training/rows.h"
#include "cuda/training/vectors.cuh"
#include "layer/activation_slopes.h"

namespace moekit::cuda::training {

// kCount adjacent outputs of one slot, on their way back through the activation.
template <int kCount>
struct SlotValues {
  // What was saved, and then dz.
  float gate[kCount];
  float up[kCount];
  float g[kCount] = {};
  float p[kCount];

  // Returns `dot` plus their part of ⟨g, act(saved)⟩.
  __device__ __forceinline__ float differentiate(const Activation& activation, float output_weight,
                                                 float dot) {
    with_slopes(activation, [&](auto slopes_at) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const ActivationSlopes slopes = slopes_at(gate[i], up[i]);
        dot = fmaf(g[i], slopes.value, dot);
        p[i] = output_weight * slopes.value;
        gate[i] = output_weight * g[i] * slopes.gate;
        up[i] = output_weight * g[i] * slopes.up;
      }
    });
    return dot;
  }

  // Writes both parts, times `factor`, to their places in a row.
  __device__ __forceinline__ void store_parts(void* matrix, DType type, const PartOrder& order,
                                              std::int64_t row, int output, float factor) const {
    const std::int64_t start = row * order.outputs() + order.place_of(0, output);
    const auto store = [&](std::int64_t place, auto value_at) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = factor * value_at(i);
      store_floats(matrix, type, place, values);
    };
    if (order.interleaved) {
      const auto woven = [&](int i) { return i % 2 == 0 ? gate[i / 2] : up[i / 2]; };
      store(start, woven);
      store(start + kCount, [&](int i) { return woven(kCount + i); });
    } else {
      if (order.parts == 2) store(start, [&](int i) { return gate[i]; });
      store(start + (order.parts - 1) * order.outputs_per_part, [&](int i) { return up[i]; });
    }
  }
};

}  // namespace moekit::cuda::training
