// Except for the ring, the tensor-core kernels load their operands straight into fragments. A sum may take
// its terms in any order, so each lane simply takes adjacent values of both operands.

#include "cuda/training/adapter_products.h"

#include "cuda/launch.h"
#include "cuda/sm80/mma.cuh"
#include "cuda/training/vectors.cuh"

namespace moekit::cuda::training {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// What one block takes.
constexpr int kSplitRows = 32;
constexpr int kShrinkRanks = 32;
constexpr int kWidenRows = 64;
constexpr int kWidenColumns = kWarps * 32;
// From here on, the ring has blocks enough to fill a GPU.
constexpr int kManyRows = 8192;

// Along which dimension the matrices have the aligned runs that a kernel wants.
enum class Runs : std::uint8_t { none, along_length, along_rank };

struct Arguments {
  SortedSlots sorted;
  ThinMatrices matrices;
  Rows input;
  void* result;
  std::int64_t stride;
  float scale;
  bool adds;
  Runs vectors;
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
  const int rows = round_up(ceil_div(tile.rows, ceil_div(tile.rows, kRows)), kTileRowStep);
  const int first = run % work.runs * rows;
  return {.expert = tile.expert, .first_row = tile.first_row + first, .rows = min(tile.rows - first, rows)};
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
  if (work.vectors == Runs::along_length) return *reinterpret_cast<const uint4*>(even.bits(rank));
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
  if (work.vectors == Runs::along_rank)
    return count > 0 ? *reinterpret_cast<const uint2*>(line.bits(rank)) : uint2{};
  const auto value = [&](int i) -> std::uint32_t { return i < count ? *line.bits(rank + i) : 0; };
  return {value(0) | value(1) << 16, value(2) | value(3) << 16};
}

// For few rows. The warps take runs of 64 inputs in turn, and their sums are added in a fixed order.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2) split_shrink_kernel(const __grid_constant__ Arguments work) {
  constexpr int kGroups = kSplitRows / 16;
  constexpr int kEighths = kShrinkRanks / 8;
  __shared__ float warp_sums[kWarps][kSplitRows][kShrinkRanks + 1];
  wait_for_previous_kernel();
  const TokenTile tile = own_rows<kSplitRows>(work);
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
  constexpr int kOwn = kSplitRows * kShrinkRanks / kThreads;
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

// For many rows. A block takes kRows rows through a ring of stages, each with a line of every row and 64
// places of the matrices. Blocks that run together are at about the same place, so they find each other's
// tokens in L2.
namespace ring {

constexpr int kRows = 128;
constexpr int kStages = 3;
constexpr int kThreads = 4 * kWarpSize;
constexpr int kPlaces = kLineBytes / 2;
constexpr int kRowsPerPass = kThreads / kLineChunks;
constexpr int kRowBytes = kRows * kLineBytes;
constexpr int kStageBytes = kRowBytes + kShrinkRanks * kLineBytes;

// In a stage, a line holds one rank. With Runs::along_rank, it holds all ranks of two places.
__device__ std::uint32_t offset_along_rank(int place, int rank) {
  return swizzled(place % 32, place / 32 * 4 + rank / kVector);
}

// `source` is where this thread copies from, and lasts from one stage to the next.
__device__ void copy_matrices(const Arguments& work, int expert, int first_place, int first_rank,
                              unsigned char* stage, const std::uint16_t*& source) {
  const ThinMatrices& matrices = work.matrices;
  const int ranks = min(matrices.rank - first_rank, kShrinkRanks);
  const int places = work.input.width - first_place;
  const auto address_of = [&](int place, int rank) {
    return RankLine(matrices, expert, first_place + place).bits(first_rank + rank);
  };
  if (work.vectors == Runs::none) {
#pragma unroll 4
    for (int index = threadIdx.x; index < ranks * kPlaces; index += kThreads) {
      const int place = index % kPlaces;
      auto* chunk = reinterpret_cast<std::uint16_t*>(stage + swizzled(index / kPlaces, place / kVector));
      chunk[place % kVector] = place < places ? *address_of(place, index / kPlaces) : 0;
    }
    return;
  }
  const bool by_rank = work.vectors == Runs::along_rank;
  const int place = by_rank ? threadIdx.x / 2 : threadIdx.x % kLineChunks * kVector;
  const int rank = by_rank ? threadIdx.x % 2 * kVector : threadIdx.x / kLineChunks;
  if (first_place > 0 && matrices.order.parts == 1) {
    source += kPlaces * matrices.parts[0].row_stride;
  } else if (place < places) {
    source = address_of(place, rank);
  }
  const auto copy = [&](int own_rank, const void* from) {
    const std::uint32_t offset =
        by_rank ? offset_along_rank(place, own_rank) : swizzled(own_rank, place / kVector);
    copy_chunk(shared_address(stage) + offset, from, place < places && own_rank < ranks);
  };
  // A product's columns past the ranks are never stored, so their lines may hold anything.
  copy(rank, source);
  if (ranks > 16) copy(rank + 16, place < places ? address_of(place, rank + 16) : source);
}

// Two operands of mma.sync: those of 16 places for each 8 of 16 ranks.
__device__ void read_matrices(const Arguments& work, Fragment& values, std::uint32_t stage, int place,
                              int rank) {
  const int lane = threadIdx.x % kWarpSize;
  if (work.vectors == Runs::along_rank)
    return sm80::load_matrices<true>(values,
                                     stage + offset_along_rank(place + lane % 16, rank + lane / 16 * 8));
  sm80::load_matrices<false>(
      values, stage + swizzled(rank + lane / 16 * 8 + lane % 8, place / kVector + lane / 8 % 2));
}

// A warp multiplies 32 rows.
template <typename T>
__global__ void __launch_bounds__(kThreads, 3) shrink_kernel(const __grid_constant__ Arguments work) {
  extern __shared__ __align__(128) unsigned char shared[];
  wait_for_previous_kernel();
  const TokenTile tile = own_rows<kRows>(work);
  if (tile.rows <= 0) return;
  const int lane = threadIdx.x % kWarpSize;
  const int own_row = threadIdx.x / kWarpSize * 32;
  const int line = threadIdx.x / kLineChunks;
  const int chunk = threadIdx.x % kLineChunks;
  const int first_rank = blockIdx.x % work.across * kShrinkRanks;
  const int ranks = work.matrices.rank - first_rank;
  std::uint32_t rows[kRows / kRowsPerPass];
#pragma unroll
  for (int pass = 0; pass < std::ssize(rows); ++pass) {
    rows[pass] =
        work.input.index_of(work.sorted, tile.first_row + min(pass * kRowsPerPass + line, tile.rows - 1));
  }

  const auto* matrix_source = static_cast<const std::uint16_t*>(work.matrices.parts[0].data);
  float sums[2][kShrinkRanks / 2] = {};
  const int steps = ceil_div(work.input.width, kPlaces);
  const auto stage_of = [](unsigned step) { return shared + step % kStages * kStageBytes; };
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      const int place = ahead * kPlaces + chunk * kVector;
      const T* source = static_cast<const T*>(work.input.data) + (place < work.input.width ? place : 0);
#pragma unroll
      for (int pass = 0; pass < std::ssize(rows); ++pass) {
        const int row = pass * kRowsPerPass + line;
        copy_chunk(shared_address(stage_of(ahead)) + swizzled(row, chunk),
                   row_address(source, rows[pass], work.input.stride * sizeof(T)),
                   place < work.input.width && row < tile.rows);
      }
      copy_matrices(work, tile.expert, ahead * kPlaces, first_rank, stage_of(ahead) + kRowBytes,
                    matrix_source);
    }
    commit_copies();
    if (step < 0 || own_row >= tile.rows) continue;
    const std::uint32_t stage = shared_address(stage_of(step));
#pragma unroll
    for (int place = 0; place < kPlaces; place += 16) {
      Fragment inputs[2];
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        sm80::load_matrices<false>(
            inputs[group], stage + swizzled(own_row + 16 * group + lane % 16, place / kVector + lane / 16));
      }
#pragma unroll
      for (int rank = 0; rank < kShrinkRanks; rank += 16) {
        if (rank >= ranks) break;
        Fragment values;
        read_matrices(work, values, stage + kRowBytes, place, rank);
#pragma unroll
        for (int group = 0; group < 2; ++group)
          sm80::multiply_fragments<T>(&sums[group][rank / 2], inputs[group], values);
      }
    }
  }

#pragma unroll
  for (int group = 0; group < 2; ++group) {
#pragma unroll
    for (int index = 0; index < kShrinkRanks / 2; index += 2) {
      const int row = own_row + 16 * group + index / 2 % 2 * 8 + lane / 4;
      const int rank = index / 4 * 8 + lane % 4 * 2;
      if (row >= tile.rows || first_rank + rank >= work.stride) continue;
      const float pair[] = {rank < ranks ? work.scale * sums[group][index] : 0,
                            rank + 1 < ranks ? work.scale * sums[group][index + 1] : 0};
      write_rounded(static_cast<T*>(work.result) + (tile.first_row + row) * work.stride + first_rank + rank,
                    pair);
    }
  }
}

}  // namespace ring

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
    sum = sum_over_lanes(sum);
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

// Whether all parts have aligned runs of `count` values in that direction.
bool has_runs(const ThinMatrices& matrices, Runs direction, int count) {
  const bool by_rank = direction == Runs::along_rank;
  if (by_rank ? matrices.rank % count != 0 : matrices.order.interleaved) return false;
  return std::ranges::all_of(matrices.parts, [&](const Strided& part) {
    return part.data == nullptr ||
           ((by_rank ? part.column_stride : part.row_stride) == 1 &&
            reinterpret_cast<std::uintptr_t>(part.data) / 2 % count == 0 &&
            (by_rank ? part.row_stride : part.column_stride) % count == 0 && part.expert_stride % count == 0);
  });
}

// The launch's blocks are counted here.
void launch(void (*kernel)(Arguments), LaunchShape shape, Arguments arguments, int rows_per_block,
            void* stream) {
  arguments.runs = ceil_div(arguments.sorted.tile_rows, rows_per_block);
  shape.blocks = std::int64_t{arguments.sorted.tiles.capacity} * arguments.runs * arguments.across;
  launch_chained(kernel, shape, arguments, stream);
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
  for (const Runs direction : {Runs::along_rank, Runs::along_length}) {
    if (has_runs(matrices, direction, kVector)) arguments.vectors = direction;
  }
  arguments.across = ceil_div(matrices.rank, kShrinkRanks);
  const bool fp16 = input.type == DType::fp16;
  if (batch_invariant_ || sorted_.slots.count < kManyRows) {
    launch(fp16 ? split_shrink_kernel<__half> : split_shrink_kernel<__nv_bfloat16>, {.threads = kThreads},
           arguments, kSplitRows, stream_);
  } else {
    launch(fp16 ? ring::shrink_kernel<__half> : ring::shrink_kernel<__nv_bfloat16>,
           {.threads = ring::kThreads, .shared_bytes = std::size_t{ring::kStages} * ring::kStageBytes},
           arguments, ring::kRows, stream_);
  }
  return rows;
}

void AdapterProducts::widen(const Rows& thin, const ThinMatrices& matrices, void* result, std::int64_t stride,
                            Mode mode) const {
  if (sorted_.slots.count == 0) return;
  Arguments arguments{sorted_, matrices, thin, result, stride, 1, mode == Mode::add};
  if (!tensor_cores_)
    return launch_chained(general_widen_kernel, {sorted_.slots.count, kThreads}, arguments, stream_);
  if (has_runs(matrices, Runs::along_rank, 4)) arguments.vectors = Runs::along_rank;
  arguments.across = ceil_div(matrices.order.outputs(), kWidenColumns);
  launch(thin.type == DType::fp16 ? widen_kernel<__half> : widen_kernel<__nv_bfloat16>, {.threads = kThreads},
         arguments, kWidenRows, stream_);
}

}  // namespace moekit::cuda::training
