#include "cuda/training/expert_sums.h"

#include "cuda/launch.h"
#include "cuda/sm80/mma.cuh"
#include "cuda/sums.cuh"
#include "cuda/training/vectors.cuh"

namespace moekit::cuda::training {
namespace {

template <int kCount>
__device__ void store_target(const Targets& targets, int expert, int place, int column,
                             const float (&values)[kCount]) {
  const MutableTensorView& part = targets.parts[targets.order.part_at(place)];
  if (part.rank == 0) return;
  store_floats(
      part.data, part.dtype,
      expert * part.strides[0] + targets.order.output_at(place) * part.strides[1] + column * part.strides[2],
      values);
}

// Whether adjacent places along `dim` make aligned vectors of 16-bit values.
__device__ bool has_vectors(const Targets& targets, int dim) {
  const auto suits = [&](const MutableTensorView& part) {
    const auto offsets = reinterpret_cast<std::uintptr_t>(part.data) / 2 | part.strides[0] |
                         part.strides[3 - dim] | part.shape[dim];
    return part.rank == 0 || (part.dtype != DType::fp32 && part.strides[dim] == 1 && offsets % kVector == 0);
  };
  return (dim == 2 || !targets.order.interleaved) && suits(targets.parts[0]) && suits(targets.parts[1]);
}

// One block's part of an expert's outer products: kDown columns of the left rows by kAcross of the right.
template <int kDown, int kAcross = kDown>
struct Patch {
  int expert;
  int first_row;
  int end_row;
  // The first column of the left rows, and of the right ones.
  int2 corner;

  static std::int64_t count(const OuterProducts& products) {
    return std::int64_t{products.sorted.experts()} * ceil_div(products.left.width, kDown) *
           ceil_div(products.right.width, kAcross);
  }

  __device__ explicit Patch(const OuterProducts& products) {
    const int down = ceil_div(products.left.width, kDown);
    const int across = ceil_div(products.right.width, kAcross);
    const int experts = products.sorted.experts();
    const int index = blockIdx.x / across;
    // Beside thin rows, all experts take the same columns of the tokens together, and find them in L2.
    const bool by_columns = kAcross < kDown && products.left.by_token;
    expert = by_columns ? index % experts : index / down;
    first_row = products.sorted.offsets[expert];
    end_row = products.sorted.offsets[expert + 1];
    corner = {(by_columns ? index / experts : index % down) * kDown,
              static_cast<int>(blockIdx.x % across) * kAcross};
  }

  // Stores value(m, n) for the whole patch. Neighbouring threads walk the dimension whose elements are
  // closer together.
  template <typename Value>
  __device__ void store(const OuterProducts& products, Value value) const {
    const Targets& targets = products.targets;
    const auto& strides = targets.parts[targets.parts[0].rank == 0 ? 1 : 0].strides;
    const int height = min(kDown, products.left.width - corner.x);
    const int width = min(kAcross, products.right.width - corner.y);
    const bool along_right = strides[2] <= strides[1];
    const int run = along_right ? width : height;
    const auto store_runs_of = [&]<int kCount>() {
      for (int i = threadIdx.x * kCount; i < height * width; i += blockDim.x * kCount) {
        const int m = along_right ? i / run : i % run;
        const int n = along_right ? i % run : i / run;
        float values[kCount];
#pragma unroll
        for (int j = 0; j < kCount; ++j) values[j] = along_right ? value(m, n + j) : value(m + j, n);
        store_target(targets, expert, corner.x + m, corner.y + n, values);
      }
    };
    if (has_vectors(targets, along_right ? 2 : 1)) return store_runs_of.template operator()<kVector>();
    store_runs_of.template operator()<1>();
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
  const Patch<kSide> patch(products);
  const auto load = [&](const Rows& rows, int first_row, int first_column, int first_line) {
    const int column = threadIdx.x % kSide;
    for (int k = threadIdx.x / kSide; k < kDepth; k += kThreads / kSide) {
      const bool present = first_row + k < patch.end_row && first_column + column < rows.width;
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
  for (int first = patch.first_row; first < patch.end_row; first += kDepth) {
    load(products.left, first, patch.corner.x, 0);
    load(products.right, first, patch.corner.y, kDepth);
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
  patch.store(products, [&](int m, int n) { return sheet[m][n]; });
}

}  // namespace general

namespace mma {

constexpr int kThreads = 256;
constexpr int kDepth = 32;
// A stage holds boxes of kDepth lines: those of the left rows, then those of the right ones.
constexpr int kBoxBytes = kDepth * kLineBytes;

// Each of eight warps has 32 columns of the left rows, and kOwnAcross of the right ones.
template <int kDown, int kAcross, int kRingStages, int kBlocks>
struct Sizes {
  using OwnPatch = Patch<kDown, kAcross>;
  static constexpr int kLeftBoxes = kDown / 64;
  static constexpr int kRightBoxes = ceil_div(kAcross, 64);
  static constexpr int kWarpsDown = kDown / 32;
  static constexpr int kOwnAcross = kAcross * kWarpsDown * kWarpSize / kThreads;
  static constexpr int kStages = kRingStages;
  static constexpr int kBlocksAtOnce = kBlocks;
  static constexpr int kStageBytes = (kLeftBoxes + kRightBoxes) * kBoxBytes;
  static constexpr int kStagedStride = kAcross + 1;
  static constexpr int kSharedBytes =
      std::max<int>(kStages * kStageBytes, kDown* kStagedStride * sizeof(float));
};

using Square = Sizes<128, 128, 4, 2>;
// For right rows as wide as a rank.
using Thin = Sizes<256, 32, 3, 3>;

// Where a chunk of one operand lies in a stage.
__device__ std::uint32_t chunk_offset(int row, int column) {
  return column / 64 * kBoxBytes + swizzled(row, column % 64 / kVector);
}

// One thread's part in copying an operand's rows. A look-up returns in order with the copies, and so as late
// as they. So the eight lanes that share a line look up eight stages at once, a round ahead.
template <int kBoxes>
class RowLoader {
 public:
  __device__ RowLoader(const SortedSlots& sorted, const Rows& rows, int first_row, int end_row,
                       int first_column)
      : sorted_(sorted),
        rows_(rows),
        row_(first_row + threadIdx.x / kLineChunks),
        end_row_(end_row),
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
    for (int box = 0; box < kBoxes; ++box) {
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

template <typename T, typename Own>
__global__ void __launch_bounds__(kThreads, Own::kBlocksAtOnce)
    outer_kernel(const __grid_constant__ OuterProducts products) {
  constexpr int kStages = Own::kStages;
  extern __shared__ __align__(128) unsigned char shared[];
  wait_for_previous_kernel();
  const typename Own::OwnPatch patch(products);
  RowLoader<Own::kLeftBoxes> left(products.sorted, products.left, patch.first_row, patch.end_row,
                                  patch.corner.x);
  RowLoader<Own::kRightBoxes> right(products.sorted, products.right, patch.first_row, patch.end_row,
                                    patch.corner.y);
  const int lane = threadIdx.x % kWarpSize;
  const int own_m = threadIdx.x / kWarpSize % Own::kWarpsDown * 32;
  const int own_n = threadIdx.x / kWarpSize / Own::kWarpsDown * Own::kOwnAcross;
  const int columns =
      patch.corner.x + own_m < products.left.width ? products.right.width - patch.corner.y - own_n : 0;

  float sums[2][Own::kOwnAcross / 2] = {};
  const int steps = ceil_div(patch.end_row - patch.first_row, kDepth);
  const auto stage_of = [](int step) { return shared_address(shared) + step % kStages * Own::kStageBytes; };
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      left.load(ahead, stage_of(ahead));
      right.load(ahead, stage_of(ahead) + Own::kLeftBoxes * kBoxBytes);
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
      for (int n = 0; n < Own::kOwnAcross; n += 16) {
        if (n >= columns) break;
        Fragment rights;
        sm80::load_matrices<true>(rights, stage_of(step) + Own::kLeftBoxes * kBoxBytes +
                                              chunk_offset(k + lane % 16, own_n + n + lane / 16 * 8));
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
      if (index / 4 * 8 >= columns) return;
      const int m = own_m + 16 * group + 8 * upper + lane / 4;
      staged[m * Own::kStagedStride + own_n + index / 4 * 8 + lane % 4 * 2 + index % 2] = sum;
    });
  }
  __syncthreads();
  patch.store(products, [&](int m, int n) { return staged[m * Own::kStagedStride + n]; });
}

template <typename Own>
void launch(const OuterProducts& products, void* stream) {
  launch_chained(
      products.left.type == DType::fp16 ? outer_kernel<__half, Own> : outer_kernel<__nv_bfloat16, Own>,
      {Own::OwnPatch::count(products), kThreads, Own::kSharedBytes}, products, stream);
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
  store_target(work.targets, expert, first_column + threadIdx.x, 0, {sum});
}

template <int kCount>
void launch_columns(const ColumnSums& sums, void* stream) {
  const std::int64_t blocks =
      std::int64_t{sums.sorted.experts()} * ceil_div(sums.rows.width, kWarpSize * kCount);
  launch_chained(column_kernel<kCount>, {blocks, kColumnWarps * kWarpSize}, sums, stream);
}

}  // namespace

void sum_outer_products_sm80(const OuterProducts& products, void* stream) {
  (products.right.width <= 64 ? mma::launch<mma::Thin> : mma::launch<mma::Square>)(products, stream);
}

void sum_outer_products_simt(const OuterProducts& products, void* stream) {
  launch_chained(general::outer_kernel, {Patch<general::kSide>::count(products), general::kThreads}, products,
                 stream);
}

void sum_columns(const ColumnSums& sums, void* stream) {
  if (sums.rows.has_vectors()) return launch_columns<kVector>(sums, stream);
  launch_columns<1>(sums, stream);
}

}  // namespace moekit::cuda::training
