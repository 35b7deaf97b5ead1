#pragma once

#include "cuda/activation.cuh"
#include "cuda/element.cuh"
#include "cuda/gemm.h"
#include "cuda/token_tiles.h"

// From a GEMM's fp32 sums to its stored rows: routing weight, bias, activation, one rounding.
namespace moekit::cuda {

// The sorted rows that one block of threads is working on.
struct TileRows {
  const Slots& slots;
  const int* row_slots;
  TokenTile tile;

  [[nodiscard]] __device__ int slot(int index) const { return row_slots[tile.first_row + index]; }
  [[nodiscard]] __device__ int input_row(const Gemm& gemm, int index) const {
    if (gemm.input_row == InputRow::sorted) return tile.first_row + index;
    return gemm.input_row == InputRow::token ? slots.token_of(slot(index)) : slot(index);
  }
  [[nodiscard]] __device__ std::int64_t output_row(const Gemm& gemm, int index) const {
    return gemm.scatters ? slot(index) : tile.first_row + index;
  }
  [[nodiscard]] __device__ float routing_weight(int index) const {
    return load_float(slots.weights, slots.weights_type, slots.index_of(slot(index), slots.weights_stride));
  }
};

__device__ inline float read_bias(const Matrices& matrices, int expert, int output) {
  return load_float(matrices.bias, matrices.bias_type,
                    expert * matrices.bias_expert_stride + output * matrices.bias_stride);
}

// Calls visit(a zero of the output's type, the place of a part's `output` in the taps, that part's sums).
template <int kCount, typename Visit>
__device__ void for_each_tap(const Gemm& gemm, std::int64_t row, int output, float (&gate)[kCount],
                             float (&up)[kCount], Visit visit) {
  const auto visit_parts = [&](auto zero) {
    const std::int64_t place = row * gemm.taps.stride + output;
    if (gemm.activation.gated()) visit(zero, place, gate);
    visit(zero, place + gemm.taps.up_offset, up);
  };
  // Only the general kernel, which finishes one sum at a time, writes fp32.
  if (kCount == 1 && gemm.output_type == DType::fp32) return visit_parts(0.0F);
  if (gemm.output_type == DType::fp16) return visit_parts(__half{});
  visit_parts(__nv_bfloat16{});
}

// Leaves in `up` the results for kCount outputs of the tile's `index`-th row.
template <int kCount>
__device__ void finish_sums(const Gemm& gemm, const TileRows& rows, int index, int output,
                            float (&gate)[kCount], float (&up)[kCount]) {
  const int row = rows.tile.first_row + index;
  if (gemm.taps.adapter_terms != nullptr) {
    for_each_tap(gemm, row, output, gate, up, [&]<typename T>(T, std::int64_t place, float(&sums)[kCount]) {
      const auto terms =
          *reinterpret_cast<const Packed<T, kCount>*>(static_cast<const T*>(gemm.taps.adapter_terms) + place);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += static_cast<float>(terms.values[i]);
    });
  }
  if (gemm.weighs) {
    const float weight = rows.routing_weight(index);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gate[i] = __fmul_rn(gate[i], weight);
      up[i] = __fmul_rn(up[i], weight);
    }
  }
  const auto add_bias = [&](const Matrices& matrices, float(&sums)[kCount]) {
    if (matrices.bias == nullptr) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += read_bias(matrices, rows.tile.expert, output + i);
  };
  add_bias(gemm.gate, gate);
  add_bias(gemm.up, up);
  if (gemm.taps.saved != nullptr) {
    for_each_tap(gemm, row, output, gate, up, [&]<typename T>(T, std::int64_t place, float(&sums)[kCount]) {
      write_rounded(static_cast<T*>(gemm.taps.saved) + place, sums);
    });
  }
  activate(gemm.activation, gate, up);
}

// For an output of any type and alignment.
__device__ inline void store_one(const Gemm& gemm, std::int64_t row, int output, float value) {
  if (gemm.addend != nullptr)
    value += load_float(gemm.addend, gemm.output_type, row * gemm.addend_stride + output);
  store_float(gemm.output, gemm.output_type, row * gemm.output_stride + output, value);
}

// Tensor cores leave a thread with a few weight rows of many tokens. Passing the sums through shared memory
// gives it adjacent outputs of one token instead, with gate and up side by side whatever their layout.
template <int kWeightRows>
struct StagedSums {
  static constexpr int kHalfRows = kWeightRows / 2;
  // The padding spreads a warp's writes over all banks.
  static constexpr int kStride = kWeightRows + 4;
  static constexpr int kCount = 4;

  // Where the sums of a row of the weight tile go, within a token's kStride floats.
  static __device__ int column_of(const Gemm& gemm, int weight_row) {
    return gemm.layout == WeightLayout::paired_columns ? weight_row % 2 * kHalfRows + weight_row / 2
                                                       : weight_row;
  }

  // Finishes `count` staged tokens, from the tile's `first`-th row, for the `weight_tile`-th tile of weights.
  // Calls store(index of the row, first output, kCount results).
  template <int kThreads, typename Store>
  static __device__ void finish(const Gemm& gemm, const TileRows& rows, const float* staged, int first,
                                int count, int weight_tile, int thread, Store store) {
    const bool gated = gemm.activation.gated();
    const int lanes = gated ? kHalfRows / kCount : kWeightRows / kCount;
    const int column = (thread & (lanes - 1)) * kCount;
    const int output = weight_tile * lanes * kCount + column;
    if (output >= gemm.width) return;
    const int step = gated ? kThreads * kCount / kHalfRows : kThreads * kCount / kWeightRows;
#pragma unroll 1
    for (int token = gated ? thread / (kHalfRows / kCount) : thread / (kWeightRows / kCount); token < count;
         token += step) {
      using Sums = Packed<float, kCount>;
      Sums gate = *reinterpret_cast<const Sums*>(staged + token * kStride + column);
      Sums up = gated ? *reinterpret_cast<const Sums*>(staged + token * kStride + kHalfRows + column) : gate;
      finish_sums(gemm, rows, first + token, output, gate.values, up.values);
      store(first + token, output, up.values);
    }
  }
};

}  // namespace moekit::cuda
