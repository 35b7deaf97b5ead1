#pragma once

// The mma.sync kernel. A block multiplies one tile of weight rows by one tile of tokens, through a ring of
// cp.async stages. Weights lie on the instruction's long side, so few tokens waste little.

#include "cuda/block_sort.cuh"
#include "cuda/launch.h"
#include "cuda/sm80/depth_split.cuh"
#include "cuda/sm80/gemm.h"
#include "cuda/sm80/loaders.cuh"
#include "cuda/sm80/mma.cuh"
#include "cuda/sums.cuh"

namespace moekit::cuda::sm80 {

// The sizes of one kernel. `Operands` has the 16-bit type, the weights' bits and layout, and a function
// multiply<Tile> that makes a warp's sums.
template <typename Operands, int kTactic, bool kWithSplit = false>
struct Tile : Operands {
  static constexpr bool kQuantized = Operands::kBits < 16;
  static constexpr int kRows = kShapes[kTactic].weight_rows;
  static constexpr int kTokens = kShapes[kTactic].tokens;
  static constexpr int kTokenWarps = kQuantized ? 1 : kShapes[kTactic].token_warps;
  static constexpr int kStageDepth = kShapes[kTactic].stage_depth(kQuantized);
  static constexpr int kSlabs = kStageDepth / kSlabDepth;
  // A kernel of its own, since merely testing for a DepthSplit costs short blocks 2%.
  static constexpr bool kSplits = kWithSplit;

  // On a multiprocessor. Narrow tiles of a short depth gain more from a fourth than from more registers.
  static constexpr int kLeastBlocks = kQuantized && kTokens == 16 ? 4 : 2;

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
  // Ada and desktop Blackwell allow a block no more than 99 KB. Expanding weights gains more from another
  // block on the SM than from a fourth stage.
  static constexpr int kStages = std::min(99 * 1024 / kStageBytes, kQuantized ? 3 : 4);
  static constexpr int kStagedBytes = kTokens * StagedSums<kRows>::kStride * sizeof(float);
  static_assert(kStagedBytes <= kStages * kStageBytes);

  static MOEKIT_HOST_DEVICE int parts_of(const BlockGemm& work) { return kSplits ? work.split.parts : 1; }

  // The dense loop has no branch, so it fills every stage, if only with zeros.
  static MOEKIT_HOST_DEVICE int stages_for(int depth) {
    return kQuantized && depth < kStages * kStageDepth ? ceil_div(depth, kStageDepth) : kStages;
  }
};

// Whether the sums want nothing but SwiGLU or no activation at all, and rounding to T.
template <typename T>
__device__ bool finishes_plainly(const Gemm& gemm) {
  return (gemm.activation.kind == Activation::Kind::swiglu ||
          gemm.activation.kind == Activation::Kind::identity) &&
         gemm.output_type == kDTypeOf<T> && gemm.addend == nullptr && !gemm.weighs && !gemm.scatters &&
         gemm.gate.bias == nullptr && gemm.up.bias == nullptr && gemm.taps.adapter_terms == nullptr &&
         gemm.taps.saved == nullptr;
}

// StagedSums::finish for those. With no choices left in it, the loop can overlap many tokens.
template <typename Tile, bool kGated>
__device__ void finish_plainly(const Gemm& gemm, const TokenTile& tile, int weight_tile,
                               const float* staged) {
  using Staged = StagedSums<Tile::kRows>;
  using Sums = Packed<float, Staged::kCount>;
  constexpr int kOutputs = kGated ? Staged::kHalfRows : Tile::kRows;
  constexpr int kLanes = kOutputs / Staged::kCount;
  constexpr int kStep = kThreads / kLanes;
  constexpr int kTogether = std::min(Tile::kTokens, 32) / kStep;
  const int column = threadIdx.x % kLanes * Staged::kCount;
  const int output = weight_tile * kOutputs + column;
  if (output >= gemm.width) return;
  auto* outputs = static_cast<typename Tile::Type*>(gemm.output) +
                  (tile.first_row + threadIdx.x / kLanes) * gemm.output_stride + output;
#pragma unroll 1
  for (int first = threadIdx.x / kLanes; first < tile.rows; first += kTogether * kStep) {
    Sums results[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const auto* sums =
          reinterpret_cast<const Sums*>(staged + (first + i * kStep) * Staged::kStride + column);
      results[i] = sums[0];
      if constexpr (kGated) {
        const Sums up = sums[kLanes];
#pragma unroll
        for (int j = 0; j < Staged::kCount; ++j)
          results[i].values[j] = swiglu(results[i].values[j], up.values[j]);
      }
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kStep < tile.rows) write_rounded(outputs, results[i].values);
      outputs = kept(outputs + kStep * gemm.output_stride);
    }
  }
}

// Finishes the sums through shared memory that the ring no longer needs.
template <typename Tile>
__device__ void store(const BlockGemm& work, const TileRows& rows, int weight_tile, typename Tile::Sums& sums,
                      float* staged) {
  using T = typename Tile::Type;
  using Staged = StagedSums<Tile::kRows>;
  const Gemm& gemm = work.gemm;
  const int lane = threadIdx.x % kWarpSize;
  for_each_sum(sums, [&](float& sum, int group, int upper, int index) {
    const int token = Tile::first_token(index / 8) + index / 4 % 2 * 8 + lane % 4 * 2 + index % 2;
    const int row = Tile::first_row(group) + 8 * upper + lane / 4;
    staged[token * Staged::kStride + (Tile::kTransposed ? Staged::column_of(gemm, row) : row)] = sum;
  });
  __syncthreads();
  if (Tile::kSplits && !add_parts<Tile::kRows>(work, rows.tile, weight_tile, staged)) return;
  if (finishes_plainly<T>(gemm)) {
    if (gemm.activation.gated()) return finish_plainly<Tile, true>(gemm, rows.tile, weight_tile, staged);
    return finish_plainly<Tile, false>(gemm, rows.tile, weight_tile, staged);
  }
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
__global__ void __launch_bounds__(kThreads, Tile::kLeastBlocks)
    mma_kernel(const __grid_constant__ BlockGemm work) {
  extern __shared__ __align__(128) unsigned char shared[];
  const Gemm& gemm = work.gemm;
  const unsigned parts = Tile::parts_of(work);
  const Steps steps = steps_of_part(ceil_div(gemm.depth, Tile::kStageDepth), blockIdx.x % parts, parts);
  wait_for_previous_kernel();
  TokenTiles tiles = work.tiles;
  if constexpr (Tile::kTokens == kTileRowStep) {
    __shared__ SortOfFewSlots sort;
    if (tiles.tiles == nullptr && work.dense_rows == 0) tiles = sort.run(work.slots, kTileRowStep);
  }
  const BlockTile tile = find_block_tile(work, tiles, blockIdx.x / parts, Tile::kRows, Tile::kTokens);
  if (tile.tokens.rows == 0) return;
  const TileRows rows{work.slots, tiles.slots, tile.tokens};
  typename Tile::Sums sums = {};
  Tile::template multiply<Tile>(gemm, rows, tile.weight_tile, steps, shared, sums);
  wait_for_copies<0>();
  __syncthreads();
  store<Tile>(work, rows, tile.weight_tile, sums, reinterpret_cast<float*>(shared));
}

template <typename Tile>
void launch_tiles(const BlockGemm& work, void* stream) {
  const std::size_t bytes =
      std::max(Tile::stages_for(work.gemm.depth) * Tile::kStageBytes, Tile::kStagedBytes);
  const std::int64_t blocks = block_count(work, Tile::kRows, Tile::kTokens) * Tile::parts_of(work);
  launch_chained(mma_kernel<Tile>, {blocks, kThreads, bytes}, work, stream);
}

template <typename Operands>
void launch_tactic(int tactic, const BlockGemm& work, void* stream) {
  if (work.split.parts > 1) return launch_tiles<Tile<Operands, kNarrow, true>>(work, stream);
  constexpr std::array kLaunchers = {launch_tiles<Tile<Operands, kNarrow>>,
                                     launch_tiles<Tile<Operands, kMedium>>,
                                     launch_tiles<Tile<Operands, kWide>>};
  kLaunchers.at(tactic)(work, stream);
}

}  // namespace moekit::cuda::sm80
