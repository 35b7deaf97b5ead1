#pragma once

#include "cuda/sm90/pipeline.cuh"

namespace moekit::cuda::sm90 {

// The scales of a row of FP8 weights: one for each 128 inputs, or one for all.
struct WeightScales {
  const float* first = nullptr;
  unsigned step = 0;

  WeightScales() = default;
  __device__ WeightScales(const Gemm& gemm, int half, int expert, int row) {
    const Matrices& matrices = gemm.matrices_of_half(half);
    const ScaleGrid& grid = matrices.grid;
    first = static_cast<const float*>(matrices.scales.data) +
            matrices.scales.index(expert, (min(row, gemm.width - 1) + grid.row_offset) / grid.rows,
                                  grid.column_offset / grid.columns);
    if (grid.columns == kInputBlock && grid.column_offset % kInputBlock == 0)
      step = matrices.scales.column_stride;
  }
  [[nodiscard]] __device__ const float* of_block(unsigned block) const { return first + block * step; }
};

// One thread's part in copying the scales that go with each stage.
template <typename Tile>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Gemm& gemm, const TileRows& rows, int weight_tile, int thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int index = pass * kTokenLoaders + thread;
      const bool copies = Tile::kQuantized && gemm.input_scales != nullptr && index < rows.tile.rows;
      first_scales_[pass] =
          copies ? static_cast<unsigned>(rows.input_row(gemm, index)) * gemm.input_scales_per_row : kNone;
    }
    if (Tile::kFamily != Family::fp8 || thread >= Tile::kRows / 16 || !gemm.scales_whole_blocks()) return;
    constexpr int kHalfRows = Tile::kConsumerRows / 2;
    const int half = thread * 16 / kHalfRows;
    const int row = gemm.first_row_of_half(weight_tile * Tile::kSharers + half / 2, half % 2, kHalfRows) +
                    thread * 16 % kHalfRows;
    weight_ = WeightScales(gemm, half % 2, rows.tile.expert, row);
  }

  __device__ void load(const Gemm& gemm, int step, SharedState<Tile>& shared,
                       const RingCursor<Tile::kStages>& stage, int thread) const {
    if (!Tile::kQuantized || gemm.input_scales == nullptr) return;
    float* const scales = shared.scales[stage.slot];
    // For FP8 products, the four of each 16 tokens that one thread scales lie together.
    const int place =
        Tile::kFamily == Family::fp8 ? (thread & ~14) | (thread & 6) << 1 | (thread & 8) >> 2 : thread;
#pragma unroll
    for (int i = 0; i < Tile::kScaleBlocks; ++i) {
      // Only a stage of several blocks can reach past the last one.
      unsigned block = static_cast<unsigned>(step) * Tile::kStageDepth / kInputBlock + i;
      if (i > 0) block = min(block, static_cast<unsigned>(gemm.depth - 1) / kInputBlock);
      const unsigned token_block = gemm.input_scales_per_row > 1 ? block : 0;
      float* const destination = scales + i * Tile::kScalesPerBlock;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (first_scales_[pass] == kNone) continue;
        copy_word(shared_address(destination + pass * kTokenLoaders + place),
                  gemm.input_scales + (first_scales_[pass] + token_block));
      }
      if (Tile::kFamily != Family::fp8 || weight_.first == nullptr) continue;
      copy_word(shared_address(destination + Tile::kTokens + thread), weight_.of_block(block));
    }
  }

 private:
  static constexpr int kPasses = ceil_div(Tile::kTokens, kTokenLoaders);
  static constexpr unsigned kNone = ~0U;

  // The executor's limit on a chunk keeps these under 2^32.
  unsigned first_scales_[kPasses];
  WeightScales weight_;
};

// The same for the fused tactics. A copy costs by the rows that it touches, not by its bytes, so one brings
// the scales of kScaleRun stages.
template <typename Tile>
class ScaleRunLoader {
 public:
  __device__ ScaleRunLoader(const Gemm& gemm, const TileRows& rows, int weight_tile, int thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int index = min(pass * kTokenLoaders + thread, rows.tile.rows - 1);
      first_scales_[pass] = static_cast<unsigned>(rows.input_row(gemm, index)) * gemm.input_scales_per_row;
    }
    const int half = thread / kScaleRun;
    if (half >= Tile::kRows / kBlockRows) return;
    weight_ = WeightScales(gemm, half % 2, rows.tile.expert,
                           gemm.first_row_of_half(weight_tile * kConsumers + half / 2, half % 2, kBlockRows));
  }

  __device__ void load(const Gemm& gemm, int step, SharedState<Tile>& shared,
                       const RingCursor<Tile::kStages>& stage, int thread) const {
    if (step % kScaleRun != 0) return;
    float* const scales = shared.scale_run(stage);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_chunk(shared_address(scales + (pass * kTokenLoaders + thread) * kScaleRun),
                 gemm.input_scales + (first_scales_[pass] + step), true);
    }
    if (weight_.first == nullptr) return;
    copy_word(shared_address(scales + Tile::kTokens * kScaleRun + thread),
              weight_.of_block(min(step + thread % kScaleRun, Tile::stages_of(gemm) - 1)));
  }

 private:
  static constexpr int kPasses = Tile::kTokens / kTokenLoaders;

  unsigned first_scales_[kPasses];
  WeightScales weight_;
};

}  // namespace moekit::cuda::sm90
