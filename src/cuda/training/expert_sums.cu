#include "cuda/training/expert_sums.h"

#include "cuda/launch.h"
#include "cuda/sm80/mma.cuh"
#include "cuda/sums.cuh"
#include "cuda/training/vectors.cuh"

namespace moekit::cuda::training {
namespace {

__device__ void store_target(const Targets& targets, int expert, int place, int column, float value) {
  const MutableTensorView& part = targets.parts[targets.order.part_at(place)];
  if (part.rank == 0) return;
  store_float(
      part.data, part.dtype,
      expert * part.strides[0] + targets.order.output_at(place) * part.strides[1] + column * part.strides[2],
      value);
}

// One block's square of an expert's outer products.
template <int kSide>
struct Square {
  int expert;
  int first_row;
  int end_row;
  // The first column of the left rows, and of the right ones.
  int2 corner;

  static std::int64_t count(const OuterProducts& products) {
    return std::int64_t{products.sorted.experts()} * ceil_div(products.left.width, kSide) *
           ceil_div(products.right.width, kSide);
  }

  __device__ explicit Square(const OuterProducts& products) {
    const int down = ceil_div(products.left.width, kSide);
    const int across = ceil_div(products.right.width, kSide);
    const int block = blockIdx.x;
    expert = block / across / down;
    first_row = products.sorted.offsets[expert];
    end_row = products.sorted.offsets[expert + 1];
    corner = {block / across % down * kSide, block % across * kSide};
  }

  // Stores value(m, n) for the whole square. Neighbouring threads walk the dimension whose elements are
  // closer together.
  template <typename Value>
  __device__ void store(const OuterProducts& products, Value value) const {
    const Targets& targets = products.targets;
    const auto& strides = targets.parts[targets.parts[0].rank == 0 ? 1 : 0].strides;
    const int height = min(kSide, products.left.width - corner.x);
    const int width = min(kSide, products.right.width - corner.y);
    const bool along_right = strides[2] <= strides[1];
    const int run = along_right ? width : height;
    for (int i = threadIdx.x; i < height * width; i += blockDim.x) {
      const int m = along_right ? i / run : i % run;
      const int n = along_right ? i % run : i / run;
      store_target(targets, expert, corner.x + m, corner.y + n, value(m, n));
    }
  }
};

namespace general {

constexpr int kSide = 64;
constexpr int kDepth = 32;
constexpr int kThreads = 256;
// A thread sums a square of this side.
constexpr int kOwn = 4;

__global__ void __launch_bounds__(kThreads) outer_kernel(const __grid_constant__ OuterProducts products) {
  using Run = Packed<float, kOwn>;
  __shared__ alignas(Run) float sheet[2 * kDepth][kSide + kOwn];
  wait_for_previous_kernel();
  const Square<kSide> square(products);
  const auto load = [&](const Rows& rows, int first_row, int first_column, int first_line) {
    const int column = threadIdx.x % kSide;
    for (int k = threadIdx.x / kSide; k < kDepth; k += kThreads / kSide) {
      const bool present = first_row + k < square.end_row && first_column + column < rows.width;
      sheet[first_line + k][column] =
          present ? load_float(
                        rows.data, rows.type,
                        rows.index_of(products.sorted, first_row + k) * rows.stride + first_column + column)
                  : 0;
    }
  };
  const int own_m = threadIdx.x / (kSide / kOwn) * kOwn;
  const int own_n = threadIdx.x % (kSide / kOwn) * kOwn;
  float sums[kOwn * kOwn] = {};
  for (int first = square.first_row; first < square.end_row; first += kDepth) {
    load(products.left, first, square.corner.x, 0);
    load(products.right, first, square.corner.y, kDepth);
    __syncthreads();
    // Summing in two levels keeps the error of many rows near that of a few.
    float partial[kOwn * kOwn] = {};
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      const Run left = *reinterpret_cast<const Run*>(&sheet[k][own_m]);
      const Run right = *reinterpret_cast<const Run*>(&sheet[kDepth + k][own_n]);
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i) partial[i] += left.values[i / kOwn] * right.values[i % kOwn];
    }
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) sums[i] += partial[i];
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) sheet[own_m + i / kOwn][own_n + i % kOwn] = sums[i];
  __syncthreads();
  square.store(products, [&](int m, int n) { return sheet[m][n]; });
}

}  // namespace general

namespace mma {

// Eight warps, each with 32 columns of the left rows and 64 of the right ones.
constexpr int kSide = 128;
constexpr int kThreads = 256;
constexpr int kDepth = 32;
constexpr int kStages = 4;
// A stage holds boxes of kDepth lines: two of the left rows, then two of the right ones.
constexpr int kBoxBytes = kDepth * kLineBytes;
constexpr int kStageBytes = 4 * kBoxBytes;
constexpr int kStagedStride = kSide + 1;
constexpr int kSharedBytes = std::max<int>(kStages * kStageBytes, kSide* kStagedStride * sizeof(float));

// Where a chunk of one operand lies in a stage.
__device__ std::uint32_t chunk_offset(int row, int column) {
  return column / 64 * kBoxBytes + swizzled(row, column % 64 / kVector);
}

// One thread's part in copying an operand's rows. A look-up returns in order with the copies, and so as late
// as they. So the eight lanes that share a line look up eight stages at once, a round ahead.
class RowLoader {
 public:
  __device__ RowLoader(const SortedSlots& sorted, const Rows& rows, const Square<kSide>& square,
                       int first_column)
      : sorted_(sorted),
        rows_(rows),
        row_(square.first_row + threadIdx.x / kLineChunks),
        end_row_(square.end_row),
        column_(first_column + threadIdx.x % kLineChunks * kVector),
        next_indices_(look_up(0)) {}

  __device__ void load(int step, std::uint32_t boxes) {
    if (step % kLineChunks == 0) {
      indices_ = rows_.by_token ? sorted_.slots.token_of(next_indices_) : next_indices_;
      next_indices_ = look_up(step + kLineChunks);
    }
    const int index = __shfl_sync(kWholeWarp, indices_, step % kLineChunks, kLineChunks);
    const __half* source = static_cast<const __half*>(rows_.data) + index * rows_.stride + column_;
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      copy_chunk(boxes + box * kBoxBytes + swizzled(threadIdx.x / kLineChunks, threadIdx.x % kLineChunks),
                 source + 64 * box, row_ + step * kDepth < end_row_ && column_ + 64 * box < rows_.width);
    }
  }

 private:
  // A slot, or the sorted row itself.
  [[nodiscard]] __device__ int look_up(int first_step) const {
    const int row = row_ + (first_step + static_cast<int>(threadIdx.x % kLineChunks)) * kDepth;
    if (row >= end_row_) return 0;
    return rows_.by_token ? sorted_.tiles.slots[row] : row;
  }

  const SortedSlots& sorted_;
  const Rows& rows_;
  int row_;
  int end_row_;
  int column_;
  int indices_ = 0;
  int next_indices_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) outer_kernel(const __grid_constant__ OuterProducts products) {
  extern __shared__ __align__(128) unsigned char shared[];
  wait_for_previous_kernel();
  const Square<kSide> square(products);
  RowLoader left(products.sorted, products.left, square, square.corner.x);
  RowLoader right(products.sorted, products.right, square, square.corner.y);
  const int lane = threadIdx.x % kWarpSize;
  const int own_m = threadIdx.x / kWarpSize % 4 * 32;
  const int own_n = threadIdx.x / kWarpSize / 4 * 64;
  // Adapters are thin, and leave most of the square empty.
  const int columns =
      square.corner.x + own_m < products.left.width ? products.right.width - square.corner.y - own_n : 0;

  float sums[2][32] = {};
  const int steps = ceil_div(square.end_row - square.first_row, kDepth);
  const auto stage_of = [](int step) { return shared_address(shared) + step % kStages * kStageBytes; };
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      left.load(ahead, stage_of(ahead));
      right.load(ahead, stage_of(ahead) + 2 * kBoxBytes);
    }
    commit_copies();
    if (step < 0 || columns <= 0) continue;
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      Fragment lefts[2];
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        sm80::load_matrices<true>(lefts[group],
                                  stage_of(step) + chunk_offset(k + lane / 16 * 8 + lane % 8,
                                                                own_m + 16 * group + lane / 8 % 2 * 8));
      }
#pragma unroll
      for (int n = 0; n < 64; n += 16) {
        if (n >= columns) break;
        Fragment rights;
        sm80::load_matrices<true>(
            rights, stage_of(step) + 2 * kBoxBytes + chunk_offset(k + lane % 16, own_n + n + lane / 16 * 8));
#pragma unroll
        for (int group = 0; group < 2; ++group) {
          sm80::mma<T>(&sums[group][n / 2], lefts[group], rights[0], rights[1]);
          sm80::mma<T>(&sums[group][n / 2 + 4], lefts[group], rights[2], rights[3]);
        }
      }
    }
  }

  __syncthreads();
  auto* const staged = reinterpret_cast<float*>(shared);
  if (columns > 0) {
    for_each_sum(sums, [&](float& sum, int group, int upper, int index) {
      const int m = own_m + 16 * group + 8 * upper + lane / 4;
      staged[m * kStagedStride + own_n + index / 4 * 8 + lane % 4 * 2 + index % 2] = sum;
    });
  }
  __syncthreads();
  square.store(products, [&](int m, int n) { return staged[m * kStagedStride + n]; });
}

}  // namespace mma

constexpr int kColumnWarps = 8;

// A block sums 32·kCount columns of one expert. Its warps take the rows in turn.
template <int kCount>
__global__ void __launch_bounds__(kColumnWarps* kWarpSize)
    column_kernel(const __grid_constant__ ColumnSums work) {
  constexpr int kColumns = kWarpSize * kCount;
  __shared__ float warp_sums[kColumnWarps][kColumns];
  const SortedSlots& sorted = work.sorted;
  const Rows& rows = work.rows;
  const int blocks_per_expert = ceil_div(rows.width, kColumns);
  const int expert = blockIdx.x / blocks_per_expert;
  const int first_column = blockIdx.x % blocks_per_expert * kColumns;
  const int warp = threadIdx.x / kWarpSize;
  const int own_column = threadIdx.x % kWarpSize * kCount;
  wait_for_previous_kernel();

  float sums[kCount] = {};
  const int end = first_column + own_column < rows.width ? sorted.offsets[expert + 1] : 0;
#pragma unroll 4
  for (int row = sorted.offsets[expert] + warp; row < end; row += kColumnWarps) {
    const float factor = work.weighs ? routing_weight(sorted.slots, sorted.tiles.slots[row]) : 1;
    float values[kCount];
    load_floats(rows.data, rows.type, rows.index_of(sorted, row) * rows.stride + first_column + own_column,
                values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = fmaf(factor, values[i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) warp_sums[warp][own_column + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= kColumns || first_column + threadIdx.x >= rows.width) return;
  float sum = 0;
  for (const auto& part : warp_sums) sum += part[threadIdx.x];
  store_target(work.targets, expert, first_column + threadIdx.x, 0, sum);
}

template <int kCount>
void launch_columns(const ColumnSums& sums, void* stream) {
  const std::int64_t blocks =
      std::int64_t{sums.sorted.experts()} * ceil_div(sums.rows.width, kWarpSize * kCount);
  launch_chained(column_kernel<kCount>, {blocks, kColumnWarps * kWarpSize}, sums, stream);
}

}  // namespace

void sum_outer_products_sm80(const OuterProducts& products, void* stream) {
  launch_chained(
      products.left.type == DType::fp16 ? mma::outer_kernel<__half> : mma::outer_kernel<__nv_bfloat16>,
      {Square<mma::kSide>::count(products), mma::kThreads, mma::kSharedBytes}, products, stream);
}

void sum_outer_products_simt(const OuterProducts& products, void* stream) {
  launch_chained(general::outer_kernel, {Square<general::kSide>::count(products), general::kThreads},
                 products, stream);
}

void sum_columns(const ColumnSums& sums, void* stream) {
  if (sums.rows.has_vectors()) return launch_columns<kVector>(sums, stream);
  launch_columns<1>(sums, stream);
}

}  // namespace moekit::cuda::training
