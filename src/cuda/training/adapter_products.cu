// The tensor-core kernels load their operands straight into fragments. A sum may take its terms in any order,
// so each lane simply takes adjacent values of both operands.

#include "cuda/training/adapter_products.h"

#include "cuda/launch.h"
#include "cuda/sm80/mma.cuh"
#include "cuda/training/vectors.cuh"

namespace moekit::cuda::training {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// What one block takes.
constexpr int kShrinkRows = 32;
constexpr int kShrinkRanks = 32;
constexpr int kWidenRows = 64;
constexpr int kWidenColumns = kWarps * 32;

struct Arguments {
  SortedSlots sorted;
  ThinMatrices matrices;
  Rows input;
  void* result;
  std::int64_t stride;
  float scale;
  bool adds;
  // The values of the matrices that a lane wants together are adjacent and aligned.
  bool reads_vectors;
  // Blocks for each run of rows, and runs for each token tile.
  int across;
  int runs;
};

// This block's rows; there may be none.
template <int kRows>
__device__ TokenTile own_rows(const Arguments& work) {
  const int run = blockIdx.x / work.across;
  if (run / work.runs >= *work.sorted.tiles.count) return {};
  const TokenTile tile = work.sorted.tiles.tiles[run / work.runs];
  const int first = run % work.runs * kRows;
  return {.expert = tile.expert, .first_row = tile.first_row + first, .rows = min(tile.rows - first, kRows)};
}

// One line of a matrix, as long as the rank.
struct RankLine {
  const Strided& part;
  std::int64_t start;

  __device__ RankLine(const ThinMatrices& matrices, int expert, int place)
      : part(matrices.parts[matrices.order.part_at(place)]),
        start(part.index(expert, matrices.order.output_at(place))) {}

  [[nodiscard]] __device__ float value(DType type, int rank) const {
    return load_float(part.data, type, start + rank * part.column_stride);
  }
  [[nodiscard]] __device__ const std::uint16_t* bits(int rank) const {
    return static_cast<const std::uint16_t*>(part.data) + start + rank * part.column_stride;
  }
};

// The values at eight places from `place`, of one rank.
__device__ uint4 load_along_length(const Arguments& work, int expert, int place, int rank) {
  const RankLine even(work.matrices, expert, place);
  if (work.reads_vectors) return *reinterpret_cast<const uint4*>(even.bits(rank));
  const RankLine odd(work.matrices, expert, place + 1);
  const int rows = work.matrices.order.interleaved ? 1 : 2;
  const auto pair = [&](int i) -> std::uint32_t {
    return even.bits(rank)[i * rows * even.part.row_stride] | odd.bits(rank)[i * rows * odd.part.row_stride]
                                                                  << 16;
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// The values of four ranks from `rank`.
__device__ uint2 load_along_rank(const Arguments& work, const RankLine& line, int rank) {
  const int count = work.matrices.rank - rank;
  if (work.reads_vectors) return count > 0 ? *reinterpret_cast<const uint2*>(line.bits(rank)) : uint2{};
  const auto value = [&](int i) -> std::uint32_t { return i < count ? *line.bits(rank + i) : 0; };
  return {value(0) | value(1) << 16, value(2) | value(3) << 16};
}

// The warps take runs of 64 inputs in turn, and their sums are added in a fixed order.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2) shrink_kernel(const __grid_constant__ Arguments work) {
  constexpr int kGroups = kShrinkRows / 16;
  constexpr int kEighths = kShrinkRanks / 8;
  __shared__ float warp_sums[kWarps][kShrinkRows][kShrinkRanks + 1];
  wait_for_previous_kernel();
  const TokenTile tile = own_rows<kShrinkRows>(work);
  if (tile.rows <= 0) return;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int first_rank = blockIdx.x % work.across * kShrinkRanks;
  const int ranks = work.matrices.rank - first_rank;
  // Rows past the last, which are never stored, repeat it.
  const T* rows[2 * kGroups];
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i) {
    const int row = tile.first_row + min(8 * i + lane / 4, tile.rows - 1);
    rows[i] =
        static_cast<const T*>(work.input.data) + work.input.index_of(work.sorted, row) * work.input.stride;
  }

  float sums[kGroups][kEighths][4] = {};
#pragma unroll 1
  for (int first = warp * 64; first < work.input.width; first += kWarps * 64) {
    const auto place_of = [&](int half) { return first + half * 32 + lane % 4 * kVector; };
    uint4 inputs[2][2 * kGroups] = {};
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      if (place_of(i % 2) < work.input.width)
        inputs[i % 2][i / 2] = __ldcg(reinterpret_cast<const uint4*>(rows[i / 2] + place_of(i % 2)));
    }
#pragma unroll
    for (int pair = 0; pair < kEighths; pair += 2) {
      if (8 * pair >= ranks) break;
      uint4 values[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int rank = 8 * (pair + i / 2) + lane / 4;
        if (place_of(i % 2) < work.input.width && rank < ranks)
          values[i] = load_along_length(work, tile.expert, place_of(i % 2), first_rank + rank);
      }
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        const uint4& lower = inputs[i % 2][i / 4 * 2];
        const uint4& upper = inputs[i % 2][i / 4 * 2 + 1];
        float* const own = sums[i / 4][pair + i % 4 / 2];
        sm80::mma<T>(own, {lower.x, upper.x, lower.y, upper.y}, values[i % 4].x, values[i % 4].y);
        sm80::mma<T>(own, {lower.z, upper.z, lower.w, upper.w}, values[i % 4].z, values[i % 4].w);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kGroups * kEighths * 4; ++i) {
    const int group = i / (kEighths * 4);
    const int eighth = i / 4 % kEighths;
    warp_sums[warp][16 * group + i / 2 % 2 * 8 + lane / 4][8 * eighth + lane % 4 * 2 + i % 2] =
        sums[group][eighth][i % 4];
  }
  __syncthreads();
  constexpr int kOwn = kShrinkRows * kShrinkRanks / kThreads;
  const int row = threadIdx.x / (kShrinkRanks / kOwn);
  const int rank = threadIdx.x % (kShrinkRanks / kOwn) * kOwn;
  if (row >= tile.rows || first_rank + rank >= work.stride) return;
  float results[kOwn] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    for (const auto& part : warp_sums) results[i] += part[row][rank + i];
    results[i] = rank + i < ranks ? work.scale * results[i] : 0;
  }
  write_rounded(static_cast<T*>(work.result) + (tile.first_row + row) * work.stride + first_rank + rank,
                results);
}

// A warp takes 32 outputs, which it deals among four products so that each lane gets eight adjacent ones.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2) widen_kernel(const __grid_constant__ Arguments work) {
  constexpr int kGroups = kWidenRows / 16;
  wait_for_previous_kernel();
  const TokenTile tile = own_rows<kWidenRows>(work);
  const int length = work.matrices.order.outputs();
  const int lane = threadIdx.x % kWarpSize;
  const int first = blockIdx.x % work.across * kWidenColumns + threadIdx.x / kWarpSize * 32;
  if (tile.rows <= 0 || first >= length) return;
  const int own_column = first + lane % 4 * kVector;
  // Calls visit(the place of eight results, which of the lane's rows they are in).
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int row = 8 * i + lane / 4;
      if (row < tile.rows && own_column < length)
        visit(static_cast<T*>(work.result) + (tile.first_row + row) * work.stride + own_column, i);
    }
  };
  float sums[kGroups][4][4] = {};
  const auto sum_of = [&](int i, int column) -> float& {
    return sums[i / 2][column / 2][i % 2 * 2 + column % 2];
  };
  if (work.adds) {
    Packed<std::uint32_t, 4> before[2 * kGroups] = {};
    for_each_vector(
        [&](T* place, int i) { before[i] = *reinterpret_cast<Packed<std::uint32_t, 4>*>(place); });
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      float values[kVector];
      load_floats(&before[i], kDTypeOf<T>, 0, values);
#pragma unroll
      for (int j = 0; j < kVector; ++j) sum_of(i, j) = values[j];
    }
  }

#pragma unroll 1
  for (int rank = lane % 4 * 4; rank < work.input.stride; rank += 16) {
    uint2 values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int place = min(first + lane / 8 * kVector + 2 * i + lane / 4 % 2, length - 1);
      values[i] = load_along_rank(work, RankLine(work.matrices, tile.expert, place), rank);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto thin = [&](int row) {
        return *reinterpret_cast<const uint2*>(
            static_cast<const T*>(work.input.data) +
            (tile.first_row + min(row, tile.rows - 1)) * work.input.stride + rank);
      };
      const uint2 lower = thin(16 * group + lane / 4);
      const uint2 upper = thin(16 * group + lane / 4 + 8);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sm80::mma<T>(sums[group][i], {lower.x, upper.x, lower.y, upper.y}, values[i].x, values[i].y);
    }
  }
  for_each_vector([&](T* place, int i) {
    float results[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) results[j] = sum_of(i, j);
    write_rounded(place, results);
  });
}

// In the general kernels a block takes one row.
__global__ void __launch_bounds__(kThreads) general_shrink_kernel(const __grid_constant__ Arguments work) {
  wait_for_previous_kernel();
  const int row = blockIdx.x;
  const int slot = work.sorted.tiles.slots[row];
  if (slot < 0) return;
  const int expert = work.sorted.slots.expert_of(slot);
  const Rows& input = work.input;
  const std::int64_t start = input.index_of(work.sorted, row) * input.stride;
  for (int rank = threadIdx.x / kWarpSize; rank < work.stride; rank += kWarps) {
    float sum = 0;
    for (int place = threadIdx.x % kWarpSize; place < input.width && rank < work.matrices.rank;
         place += kWarpSize) {
      sum = fmaf(load_float(input.data, input.type, start + place),
                 RankLine(work.matrices, expert, place).value(input.type, rank), sum);
    }
    sum = sum_over_warp(sum);
    if (threadIdx.x % kWarpSize == 0)
      store_float(work.result, input.type, row * work.stride + rank, work.scale * sum);
  }
}

__global__ void __launch_bounds__(kThreads) general_widen_kernel(const __grid_constant__ Arguments work) {
  wait_for_previous_kernel();
  const int row = blockIdx.x;
  const int slot = work.sorted.tiles.slots[row];
  if (slot < 0) return;
  const int expert = work.sorted.slots.expert_of(slot);
  const Rows& thin = work.input;
  for (int place = threadIdx.x; place < work.matrices.order.outputs(); place += kThreads) {
    const RankLine line(work.matrices, expert, place);
    float sum = 0;
    for (int rank = 0; rank < work.matrices.rank; ++rank)
      sum =
          fmaf(load_float(thin.data, thin.type, row * thin.stride + rank), line.value(thin.type, rank), sum);
    if (work.adds) sum += load_float(work.result, thin.type, row * work.stride + place);
    store_float(work.result, thin.type, row * work.stride + place, sum);
  }
}

// Whether runs of `count` 16-bit values are aligned, if they lie `step` apart and lines of them
// `line_stride`.
bool has_runs(const Strided& part, int count, std::int64_t step, std::int64_t line_stride) {
  return part.data == nullptr || (step == 1 && reinterpret_cast<std::uintptr_t>(part.data) / 2 % count == 0 &&
                                  line_stride % count == 0 && part.expert_stride % count == 0);
}

void launch(void (*kernel)(Arguments), Arguments arguments, int rows_per_block, void* stream) {
  arguments.runs = ceil_div(arguments.sorted.tile_rows, rows_per_block);
  launch_chained(
      kernel, {std::int64_t{arguments.sorted.tiles.capacity} * arguments.runs * arguments.across, kThreads},
      arguments, stream);
}

}  // namespace

Rows AdapterProducts::shrink(const Rows& input, const ThinMatrices& matrices, float scale,
                             void* result) const {
  const Rows rows{result, input.type, padded_rank(matrices.rank), matrices.rank};
  if (sorted_.slots.count == 0) return rows;
  Arguments arguments{sorted_, matrices, input, result, rows.stride, scale};
  if (!tensor_cores_) {
    launch_chained(general_shrink_kernel, {sorted_.slots.count, kThreads}, arguments, stream_);
    return rows;
  }
  arguments.reads_vectors =
      !matrices.order.interleaved && std::ranges::all_of(matrices.parts, [](const Strided& part) {
        return has_runs(part, kVector, part.row_stride, part.column_stride);
      });
  arguments.across = ceil_div(matrices.rank, kShrinkRanks);
  launch(input.type == DType::fp16 ? shrink_kernel<__half> : shrink_kernel<__nv_bfloat16>, arguments,
         kShrinkRows, stream_);
  return rows;
}

void AdapterProducts::widen(const Rows& thin, const ThinMatrices& matrices, void* result, std::int64_t stride,
                            Mode mode) const {
  if (sorted_.slots.count == 0) return;
  Arguments arguments{sorted_, matrices, thin, result, stride, 1, mode == Mode::add};
  if (!tensor_cores_)
    return launch_chained(general_widen_kernel, {sorted_.slots.count, kThreads}, arguments, stream_);
  arguments.reads_vectors =
      matrices.rank % 4 == 0 && std::ranges::all_of(matrices.parts, [](const Strided& part) {
        return has_runs(part, 4, part.column_stride, part.row_stride);
      });
  arguments.across = ceil_div(matrices.order.outputs(), kWidenColumns);
  launch(thin.type == DType::fp16 ? widen_kernel<__half> : widen_kernel<__nv_bfloat16>, arguments, kWidenRows,
         stream_);
}

}  // namespace moekit::cuda::training
