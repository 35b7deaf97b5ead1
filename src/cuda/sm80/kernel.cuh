#pragma once

// The mma.sync kernel. A block multiplies one tile of weight rows by one tile of tokens, through a ring of
// cp.async stages. Weights lie on the instruction's long side, so few tokens waste little.

#include "cuda/launch.h"
#include "cuda/sm80/gemm.h"
#include "cuda/sm80/loaders.cuh"
#include "cuda/sm80/mma.cuh"
#include "cuda/sums.cuh"

namespace moekit::cuda::sm80 {

struct StoredAsRows {
  static constexpr bool kTransposed = false;
};

// The sizes of one kernel. `Operands` has the 16-bit type, the weights' bits and layout, and a class
// Multiplier<Tile> that adds each stage to a warp's sums.
template <typename Operands, int kTactic>
struct Tile : Operands {
  static constexpr bool kQuantized = Operands::kBits < 16;
  static constexpr int kRows = kShapes[kTactic].weight_rows;
  static constexpr int kTokens = kShapes[kTactic].tokens;
  static constexpr int kTokenWarps = kShapes[kTactic].token_warps;
  static constexpr int kSlabs = kShapes[kTactic].slabs * (kQuantized ? 2 : 1);
  static constexpr int kStageDepth = kSlabs * kSlabDepth;

  // A warp has kRowGroups of 16 weight rows and kTokenGroups of 16 tokens. Warps take token groups in turn,
  // so that a short tile still occupies them all.
  static constexpr int kRowGroups = kRows / 16 / (kThreads / kWarpSize / kTokenWarps);
  static constexpr int kTokenGroups = kTokens / 16 / kTokenWarps;
  using Sums = float[kRowGroups][8 * kTokenGroups];

  static __device__ int first_row(int group) {
    return (threadIdx.x / kWarpSize / kTokenWarps * kRowGroups + group) * 16;
  }
  static __device__ int first_token(int group) {
    return (group * kTokenWarps + threadIdx.x / kWarpSize % kTokenWarps) * 16;
  }

  // A stage holds the weights, kSlabs slabs of a line for each token, and the tokens' scales.
  static constexpr int kTokensOffset =
      round_up(Operands::kBits == 4 ? kRows / kRecordRows * kSlabs * Operands::kRecordBytes
                                    : kRows * kStageDepth * Operands::kBits / 8,
               kLineBytes);
  static constexpr int kSlabBytes = kTokens * kLineBytes;
  static constexpr int kScalesOffset = kTokensOffset + kSlabs * kSlabBytes;
  static constexpr int kScaleBlocks = kQuantized ? kStageDepth / kInputBlock : 0;
  static constexpr int kStageBytes = round_up(kScalesOffset + kScaleBlocks * kTokens * 4, kLineBytes);
  // Ada and desktop Blackwell allow a block no more than 99 KB.
  static constexpr int kStages = std::min(99 * 1024 / kStageBytes, 4);
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kTokens * StagedSums<kRows>::kStride * sizeof(float) <= kSharedBytes);
};

// Finishes the sums through shared memory that the ring no longer needs.
template <typename Tile>
__device__ void store(const Gemm& gemm, const TileRows& rows, int weight_tile, typename Tile::Sums& sums,
                      float* staged) {
  using T = typename Tile::Type;
  using Staged = StagedSums<Tile::kRows>;
  const int lane = threadIdx.x % kWarpSize;
  for_each_sum(sums, [&](float& sum, int group, int upper, int index) {
    const int token = Tile::first_token(index / 8) + index / 4 % 2 * 8 + lane % 4 * 2 + index % 2;
    staged[token * Staged::kStride + Staged::column_of(gemm, Tile::first_row(group) + 8 * upper + lane / 4)] =
        sum;
  });
  __syncthreads();
  // Only dense products, such as a router's, ask for more.
  const bool plain_output = Tile::kQuantized || (gemm.output_type == kDTypeOf<T> && gemm.addend == nullptr);
  Staged::template finish<kThreads>(
      gemm, rows, staged, 0, rows.tile.rows, weight_tile, threadIdx.x,
      [&](int index, int output, const float(&results)[Staged::kCount]) {
        const std::int64_t row = rows.output_row(gemm, index);
        if (plain_output) {
          write_rounded(static_cast<T*>(gemm.output) + row * gemm.output_stride + output, results);
        } else {
#pragma unroll
          for (int i = 0; i < Staged::kCount; ++i) store_one(gemm, row, output + i, results[i]);
        }
      });
}

template <typename Tile>
__device__ void multiply_tile(const BlockGemm& work, int block) {
  extern __shared__ __align__(128) unsigned char shared[];
  const Gemm& gemm = work.gemm;
  const BlockTile tile = find_block_tile(work, block, Tile::kRows, Tile::kTokens);
  if (tile.tokens.rows == 0) return;
  const TileRows rows{work.slots, work.tiles.slots, tile.tokens};
  const std::conditional_t<Tile::kBits == 4, RecordLoader<Tile>, LineLoader<Tile>> weights(
      gemm, tile.tokens.expert, tile.weight_tile);
  const TokenLoader<Tile> tokens(gemm, rows);
  const ScaleLoader<Tile> scales(gemm, rows);

  // Multiply each stage while the next ones are in flight.
  typename Tile::template Multiplier<Tile> multiplier(gemm, tile);
  typename Tile::Sums sums = {};
  const int steps = ceil_div(gemm.depth, Tile::kStageDepth);
#pragma unroll 1
  for (int step = 1 - Tile::kStages; step < steps; ++step) {
    wait_for_copies<Tile::kStages - 2>();
    __syncthreads();
    if (const int ahead = step + Tile::kStages - 1; ahead < steps) {
      const std::uint32_t stage = shared_address(shared) + ahead % Tile::kStages * Tile::kStageBytes;
      weights.load(ahead, stage);
      tokens.load(ahead, stage + Tile::kTokensOffset);
      if constexpr (Tile::kQuantized) scales.load(gemm, ahead, stage + Tile::kScalesOffset);
    }
    commit_copies();
    if (step >= 0) multiplier.add_stage(shared + step % Tile::kStages * Tile::kStageBytes, sums);
  }
  multiplier.finish(sums);
  __syncthreads();
  store<Tile>(gemm, rows, tile.weight_tile, sums, reinterpret_cast<float*>(shared));
}

}  // namespace moekit::cuda::sm80
