// The mma.sync kernel. A block multiplies one tile of weight rows by one tile of tokens, through a ring of
// cp.async stages. Weights lie on the instruction's long side, so few tokens waste little.

#include "cuda/sm80/gemm.h"

#include "cuda/async_copy.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/launch.h"
#include "cuda/sm80/mma.cuh"

namespace moekit::cuda::sm80 {
namespace {

constexpr int kThreads = 128;
constexpr int kSlabDepth = 64;
constexpr int kChunkElements = 8;
constexpr int kLinesPerPass = kThreads / kLineChunks;

template <int kTactic>
struct Tile {
  static constexpr int kRows = kShapes[kTactic].weight_rows;
  static constexpr int kTokens = kShapes[kTactic].tokens;
  static constexpr int kTokenWarps = kShapes[kTactic].token_warps;
  static constexpr int kSlabs = kShapes[kTactic].slabs;
  static constexpr int kStages = kShapes[kTactic].stages;
  static constexpr int kWarpRows = kRows / (kThreads / kWarpSize / kTokenWarps);
  // Warps take groups of 16 tokens in turn, so that a short tile still occupies them all.
  static constexpr int kWarpGroups = kTokens / 16 / kTokenWarps;
  // A slab holds the weights' lines, then the tokens'.
  static constexpr int kSlabBytes = (kRows + kTokens) * kLineBytes;
  static constexpr int kStageBytes = kSlabs * kSlabBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kSharedBytes <= 99 * 1024, "Ada and desktop Blackwell allow a block no more");
  static_assert(kTokens * StagedSums<kRows>::kStride * sizeof(float) <= kSharedBytes);
};

// One thread's part in copying the operands. A line of weights is 64 inputs of one row or, if they are
// transposed, 64 rows of one input.
template <typename T, typename Tile, bool kTransposed>
class Loader {
 public:
  __device__ Loader(const Gemm& gemm, const TileRows& rows, int weight_tile) : depth_(gemm.depth) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int tile_row = kTransposed ? part * 64 + chunk() * kChunkElements : part * kHalfRows + line();
      const int half = tile_row / kHalfRows;
      const Matrices& matrices = gemm.matrices_of_half(half);
      const int row = gemm.first_row_of_half(weight_tile, half, kHalfRows) + tile_row % kHalfRows;
      line_stride_[part] = kTransposed ? matrices.input_stride : matrices.output_stride;
      rows_left_[part] = gemm.loaded_rows() - row;
      weights_[part] = static_cast<const T*>(matrices.weight) + rows.tile.expert * matrices.expert_stride +
                       (kTransposed ? line() * line_stride_[part] + row
                                    : row * line_stride_[part] + chunk() * kChunkElements);
    }
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      const int index = pass * kLinesPerPass + line();
      tokens_[pass] = index >= rows.tile.rows
                          ? nullptr
                          : static_cast<const T*>(gemm.input) +
                                rows.input_row(gemm, index) * gemm.input_stride + chunk() * kChunkElements;
    }
  }

  __device__ void load_slab(std::uint32_t slab, int first_input) const {
    const std::uint32_t destination = slab + swizzled(line(), chunk());
    const bool chunk_in_depth = first_input + chunk() * kChunkElements < depth_;
#pragma unroll
    for (int pass = 0; pass < Tile::kRows / kLinesPerPass; ++pass) {
      const int part = pass * kLinesPerPass / kPartLines;
      const int lines = pass * kLinesPerPass % kPartLines;
      const std::uint32_t target = destination + pass * kLinesPerPass * kLineBytes;
      if constexpr (kTransposed) {
        copy_chunk(target, weights_[part] + (first_input + lines) * line_stride_[part],
                   rows_left_[part] > 0 && first_input + lines + line() < depth_);
      } else {
        copy_chunk(target, weights_[part] + lines * line_stride_[part] + first_input,
                   lines < rows_left_[part] && chunk_in_depth);
      }
    }
    // Lines past the tile's last token keep old values, which reach only sums that are never stored.
#pragma unroll
    for (int pass = 0; pass < kTokenPasses; ++pass) {
      if (tokens_[pass] == nullptr) continue;
      copy_chunk(destination + (Tile::kRows + pass * kLinesPerPass) * kLineBytes, tokens_[pass] + first_input,
                 chunk_in_depth);
    }
  }

 private:
  static constexpr int kHalfRows = Tile::kRows / 2;
  // A part is a run of lines that this thread reads from one matrix.
  static constexpr int kPartLines = kTransposed ? 64 : kHalfRows;
  static constexpr int kParts = Tile::kRows / kPartLines;
  static constexpr int kTokenPasses = Tile::kTokens / kLinesPerPass;

  static __device__ int line() { return threadIdx.x / kLineChunks; }
  static __device__ int chunk() { return threadIdx.x % kLineChunks; }

  const T* weights_[kParts];
  std::int64_t line_stride_[kParts];
  int rows_left_[kParts];
  const T* tokens_[kTokenPasses];
  int depth_;
};

// One warp's sums: kWarpRows weight rows by kWarpGroups groups of 16 tokens.
template <typename T, typename Tile, bool kTransposed>
class WarpSums {
 public:
  // With kFull, every group has tokens, and the loop is free of branches.
  template <bool kFull>
  __device__ void add_slab(std::uint32_t slab, int tokens) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int step = 0; step < kSlabDepth / 16; ++step) {
      Fragment weights[kRowGroups];
#pragma unroll
      for (int i = 0; i < kRowGroups; ++i) {
        const int row = first_row() + i * 16;
        load_matrices<kTransposed>(
            weights[i], slab + (kTransposed ? swizzled(row / 64 * 64 + step * 16 + lane / 16 * 8 + lane % 8,
                                                       row % 64 / kChunkElements + lane / 8 % 2)
                                            : swizzled(row + lane % 16, 2 * step + lane / 16)));
      }
#pragma unroll
      for (int group = 0; group < Tile::kWarpGroups; ++group) {
        if (!kFull && first_token(group) >= tokens) break;
        Fragment x;
        load_matrices<false>(x, slab + swizzled(Tile::kRows + first_token(group) + lane / 16 * 8 + lane % 8,
                                                2 * step + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < kRowGroups; ++i) {
          mma<T>(sums_[i][2 * group], weights[i], x[0], x[1]);
          mma<T>(sums_[i][2 * group + 1], weights[i], x[2], x[3]);
        }
      }
    }
  }

  __device__ void stage(const Gemm& gemm, float* staged) const {
    using Staged = StagedSums<Tile::kRows>;
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 2 * kRowGroups; ++i) {
      float* column = staged + Staged::column_of(gemm, first_row() + i * 8 + lane / 4);
#pragma unroll
      for (int j = 0; j < 4 * Tile::kWarpGroups; ++j) {
        const int token = first_token(j / 4) + j / 2 % 2 * 8 + lane % 4 * 2 + j % 2;
        column[token * Staged::kStride] = sums_[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }

 private:
  static constexpr int kRowGroups = Tile::kWarpRows / 16;

  static __device__ int first_row() { return threadIdx.x / kWarpSize / Tile::kTokenWarps * Tile::kWarpRows; }
  static __device__ int first_token(int group) {
    return (group * Tile::kTokenWarps + threadIdx.x / kWarpSize % Tile::kTokenWarps) * 16;
  }

  float sums_[kRowGroups][2 * Tile::kWarpGroups][4] = {};
};

template <typename T, typename Tile, bool kTransposed>
__global__ void __launch_bounds__(kThreads) gemm_kernel(const __grid_constant__ BlockGemm work) {
  extern __shared__ __align__(128) unsigned char shared[];
  const Gemm& gemm = work.gemm;
  wait_for_previous_kernel();
  const BlockTile tile = find_block_tile(work, Tile::kRows, Tile::kTokens);
  if (tile.tokens.rows == 0) return;
  const TileRows rows{work.slots, work.tiles.slots, tile.tokens};

  const Loader<T, Tile, kTransposed> loader(gemm, rows, tile.weight_tile);
  const int steps = ceil_div(gemm.depth, Tile::kSlabs * kSlabDepth);
  const auto slab_address = [&](int step, int slab) {
    return shared_address(shared) + step % Tile::kStages * Tile::kStageBytes + slab * Tile::kSlabBytes;
  };
  const auto load_stage = [&](int step) {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      if (step < steps) loader.load_slab(slab_address(step, slab), (step * Tile::kSlabs + slab) * kSlabDepth);
    }
    commit_copies();
  };

  // Multiply each stage while the next ones are in flight.
  WarpSums<T, Tile, kTransposed> sums;
#pragma unroll 1
  for (int step = 1 - Tile::kStages; step < steps; ++step) {
    wait_for_copies<Tile::kStages - 2>();
    __syncthreads();
    load_stage(step + Tile::kStages - 1);
    if (step < 0) continue;
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      if (Tile::kWarpGroups == 1 || tile.tokens.rows > Tile::kTokens - 16) {
        sums.template add_slab<true>(slab_address(step, slab), tile.tokens.rows);
      } else {
        sums.template add_slab<false>(slab_address(step, slab), tile.tokens.rows);
      }
    }
  }

  // Finish the sums through the ring's memory.
  auto* staged = reinterpret_cast<float*>(shared);
  __syncthreads();
  sums.stage(gemm, staged);
  __syncthreads();
  const bool plain_output = gemm.output_type == kDTypeOf<T> && gemm.addend == nullptr;
  StagedSums<Tile::kRows>::template finish<kThreads>(
      gemm, rows, staged, 0, tile.tokens.rows, tile.weight_tile, threadIdx.x,
      [&](int index, int output, const float(&results)[4]) {
        const std::int64_t row = rows.output_row(gemm, index);
        if (plain_output)
          return write_rounded(static_cast<T*>(gemm.output) + row * gemm.output_stride + output, results);
#pragma unroll
        for (int i = 0; i < 4; ++i) store_one(gemm, row, output + i, results[i]);
      });
}

template <typename T, typename Tile>
void launch(const BlockGemm& work, void* stream) {
  const auto kernel =
      work.gemm.layout == WeightLayout::rows ? gemm_kernel<T, Tile, false> : gemm_kernel<T, Tile, true>;
  launch_chained(kernel, {block_count(work, Tile::kRows, Tile::kTokens), kThreads, Tile::kSharedBytes}, work,
                 stream);
}

template <typename T>
void launch(int tactic, const BlockGemm& work, void* stream) {
  constexpr std::array kLaunchers = {launch<T, Tile<kNarrow>>, launch<T, Tile<kMedium>>,
                                     launch<T, Tile<kWide>>};
  kLaunchers.at(tactic)(work, stream);
}

}  // namespace

void multiply(int tactic, const BlockGemm& work, void* stream) {
  if (work.gemm.input_type == DType::bf16) {
    launch<__nv_bfloat16>(tactic, work, stream);
  } else {
    launch<__half>(tactic, work, stream);
  }
}

}  // namespace moekit::cuda::sm80
