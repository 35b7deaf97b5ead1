#pragma once

#include "cuda/decode/split/arguments.h"
#include "cuda/epilogue.cuh"
#include "cuda/formats/fragment.cuh"
#include "cuda/sums.cuh"

namespace moekit::cuda::decode::split {

// For each half of a unit; see sums.cuh.
using UnitSums = float[2][4];

// Takes a unit from its sums to its stored rows. What that needs is fetched before the unit is multiplied.
template <typename Codec>
class UnitStore {
 public:
  __device__ explicit UnitStore(const Phase& phase)
      : only_rounds_(!phase.gemm.weighs && phase.gemm.gate.bias == nullptr && phase.gemm.up.bias == nullptr &&
                     phase.gemm.activation.kind == Activation::Kind::identity),
        outputs_(kHalfRows + phase.second_half_offset) {}

  __device__ void enter_tile(const Arguments& arguments, const Phase& phase, const TokenTiles& tiles,
                             int index) {
    const Gemm& gemm = phase.gemm;
    const TileRows rows{arguments.slots, tiles.slots, tiles.tiles[index]};
    const int last = rows.tile.rows - 1;
    expert_ = rows.tile.expert;
    destination_ = static_cast<T*>(gemm.output) + lane_index() % 4 * 2 +
                   rows.output_row(gemm, min(lane_index() / 4, last)) * gemm.output_stride;
    width_ = lane_index() / 4 <= last ? gemm.width : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (gemm.weighs) weights_[i] = rows.routing_weight(min(lane_index() % 4 * 2 + i, last));
      if constexpr (Codec::kFactor != 1) global_scales_[i] = phase.half(i).global_scale(expert_);
    }
  }

  __device__ void enter_unit(const Phase& phase, int part) {
    if (only_rounds_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrices& matrices = phase.half(half);
      if (matrices.bias == nullptr) continue;
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        const int row = min(phase.first_row(part, half) + 8 * upper + lane_index() / 4, phase.gemm.width - 1);
        biases_[half][upper] = read_bias(matrices, expert_, row);
      }
    }
  }

  __device__ void store(const Phase& phase, int part, UnitSums& sums) const {
    const Gemm& gemm = phase.gemm;
    if constexpr (Codec::kFactor != 1)
      scale_rows(sums, [&](int half, int /*upper*/) { return Codec::kFactor * global_scales_[half]; });
    if (!only_rounds_) finish(phase, sums);

    // Widths are multiples of 8.
    const int output = part * outputs_;
    const int room = min(width_ - output, outputs_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* const two = &sums[i / 2][i % 2 * 2];
      const std::uint32_t pair = transposed(kIsHalf<T> && gemm.output_type == DType::fp16
                                                ? round_pair<__half>(two[0], two[1])
                                                : round_pair<__nv_bfloat16>(two[0], two[1]));
      if (8 * i < room) reinterpret_cast<std::uint32_t*>(destination_ + output)[4 * i] = pair;
    }
  }

 private:
  using T = typename Codec::Type;

  __device__ void finish(const Phase& phase, UnitSums& sums) const {
    const Gemm& gemm = phase.gemm;
    if (gemm.weighs)
      for_each_sum(sums, [&](float& sum, int, int, int index) { sum = __fmul_rn(sum, weights_[index % 2]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (phase.half(half).bias == nullptr) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[half][i] += biases_[half][i / 2];
    }

    const bool gated = phase.second_half_offset == 0;
    if (gemm.activation.kind != Activation::Kind::identity) {
      // The loop is rolled, so each activation is compiled once. With a gate, it leaves the results first.
#pragma unroll 1
      for (int turn = gated ? 1 : 0; turn < 2; ++turn) {
        activate(gemm.activation, sums[0], sums[1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float result = sums[1][i];
          sums[1][i] = sums[0][i];
          sums[0][i] = result;
        }
      }
    }
  }

  // From two tokens of one weight row in each lane, to two adjacent outputs of token lane / 4.
  static __device__ std::uint32_t transposed(std::uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  }

  bool only_rounds_;
  int outputs_;
  int expert_ = 0;
  // Of token lane / 4. The width is 0 if there is none.
  T* destination_ = nullptr;
  int width_ = 0;
  float weights_[2] = {};
  float global_scales_[2] = {};
  float biases_[2][2] = {};
};

}  // namespace moekit::cuda::decode::split
