#include <algorithm>

#include "cuda/api.h"
#include "cuda/element.cuh"
#include "cuda/layouts.h"
#include "cuda/runtime.h"
#include "moekit/error.h"
#include "parallel/cuda/flag.h"
#include "parallel/row_ops.h"

namespace moekit::parallel {
namespace {

using cuda::kWarpSize;
using cuda::kWholeWarp;
using cuda::Packed;

constexpr int kThreads = 256;
constexpr int kAssignThreads = 1024;
// The elements that a thread takes at once from aligned rows.
constexpr int kVector = 8;

__device__ unsigned lanes_before() { return (1U << threadIdx.x % kWarpSize) - 1; }

template <typename T, int kCount>
__device__ void add_as(const void* data, std::int64_t index, float factor, float (&sums)[kCount]) {
  // No load is wider than 16 bytes, so no more alignment is needed.
  constexpr int kEach = sizeof(T) * kCount > 16 ? kCount / 2 : kCount;
#pragma unroll
  for (int first = 0; first < kCount; first += kEach) {
    const auto loaded =
        *reinterpret_cast<const Packed<T, kEach>*>(static_cast<const T*>(data) + index + first);
#pragma unroll
    for (int i = 0; i < kEach; ++i) sums[first + i] += factor * static_cast<float>(loaded.values[i]);
  }
}

template <int kCount>
__device__ void add(const TensorView& matrix, std::int64_t row, int column, float factor,
                    float (&sums)[kCount]) {
  const std::int64_t index = row * matrix.strides[0] + column;
  if (matrix.dtype == DType::bf16) return add_as<__nv_bfloat16>(matrix.data, index, factor, sums);
  if (matrix.dtype == DType::fp16) return add_as<__half>(matrix.data, index, factor, sums);
  add_as<float>(matrix.data, index, factor, sums);
}

template <int kCount>
__device__ void store(const MutableTensorView& matrix, std::int64_t row, int column,
                      const float (&values)[kCount]) {
  const std::int64_t index = row * matrix.strides[0] + column;
  if (matrix.dtype == DType::bf16)
    return cuda::write_rounded(static_cast<__nv_bfloat16*>(matrix.data) + index, values);
  if (matrix.dtype == DType::fp16)
    return cuda::write_rounded(static_cast<__half*>(matrix.data) + index, values);
  float* to = static_cast<float*>(matrix.data) + index;
  if constexpr (kCount == kVector) {
    cuda::write_rounded(to, {values[0], values[1], values[2], values[3]});
    cuda::write_rounded(to + 4, {values[4], values[5], values[6], values[7]});
  } else {
    *to = values[0];
  }
}

__device__ std::int64_t id_of(const TensorView& ids, std::int64_t token, int slot) {
  return cuda::load_integer(ids.data, ids.dtype, token * ids.strides[0] + slot);
}

__device__ float float_of(const TensorView& matrix, std::int64_t row, int column) {
  return cuda::load_float(matrix.data, matrix.dtype, row * matrix.strides[0] + column);
}

// The rows of a token, in the order of their groups, if each group has `group_rows`.
struct TokenRows {
  std::int64_t rows[kMaxTopK];
  int count;
  bool lost;

  // The whole block calls it.
  __device__ void find(const Routes& routes, std::int64_t token, std::int64_t group_rows) {
    if (threadIdx.x < kWarpSize) {
      int found = 0;
      bool no_room = false;
      for (int first = 0; first < routes.groups(); first += kWarpSize) {
        const int group = first + threadIdx.x;
        std::int64_t place = Routes::kNotWanted;
        if (group < routes.groups()) {
          place = routes.places == nullptr ? token : routes.places[token * routes.groups() + group];
        }
        const unsigned placed = __ballot_sync(kWholeWarp, place >= 0);
        if (place >= 0) rows[found + __popc(placed & lanes_before())] = group * group_rows + place;
        found += __popc(placed);
        no_room |= __any_sync(kWholeWarp, place == Routes::kNoRoom) != 0;
      }
      if (threadIdx.x == 0) {
        count = found;
        lost = no_room;
      }
    }
    __syncthreads();
  }
};

// A block takes one group and one chunk, and numbers the tokens that want it.
__global__ void __launch_bounds__(kAssignThreads) assign_kernel(const __grid_constant__ Assign job) {
  const Routes& routes = job.routes;
  const int group = blockIdx.x;
  const int chunk = blockIdx.y;
  const std::int64_t lowest = routes.first_id + routes.experts.start(group);
  const std::int64_t highest = lowest + routes.experts.length(group) - 1;
  const std::int64_t end = job.chunks.start(chunk + 1);
  __shared__ int wanted_in_warp[kAssignThreads / kWarpSize];
  std::int64_t taken = 0;
  for (std::int64_t first = job.chunks.start(chunk); first < end; first += kAssignThreads) {
    const std::int64_t token = first + threadIdx.x;
    bool wanted = false;
    for (int slot = 0; token < end && slot < job.topk_ids.shape[1]; ++slot) {
      const std::int64_t id = id_of(job.topk_ids, token, slot);
      wanted |= id >= lowest && id <= highest;
    }
    const unsigned votes = __ballot_sync(kWholeWarp, wanted);
    if (threadIdx.x % kWarpSize == 0) wanted_in_warp[threadIdx.x / kWarpSize] = __popc(votes);
    __syncthreads();
    const unsigned lane = threadIdx.x % kWarpSize;
    const int earlier =
        __reduce_add_sync(kWholeWarp, lane < threadIdx.x / kWarpSize ? wanted_in_warp[lane] : 0);
    const std::int64_t turn = taken + earlier + __popc(votes & lanes_before());
    taken += __syncthreads_count(wanted);
    if (token >= end) continue;
    routes.places[token * routes.groups() + group] =
        wanted ? (turn < routes.room ? static_cast<std::int32_t>(turn) : Routes::kNoRoom)
               : Routes::kNotWanted;
  }
  for (int member = threadIdx.x; member < routes.ranks_in_group; member += kAssignThreads) {
    Header& header = routes.headers[group * routes.ranks_in_group + member];
    if (chunk == 0) header.plan = job.plan;
    header.rows[chunk] = static_cast<std::int32_t>(taken < routes.room ? taken : routes.room);
  }
}

// A block takes a token, and the padding row of the same index. `Unit` divides the rows of x.
template <typename Unit>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Pack job) {
  const Routes& routes = job.routes;
  const TensorView& x = job.batch.x;
  const std::int64_t token = blockIdx.x;
  const int top_k = job.batch.topk_ids.shape[1];
  const int hidden = x.shape[1];
  for (int index = threadIdx.x; token < job.padded_rows && index < routes.groups() * top_k;
       index += kThreads) {
    const int group = index / top_k;
    if (token < routes.headers[group * routes.ranks_in_group].rows[job.chunk]) continue;
    std::byte* message = job.messages + (group * routes.room + token) * job.row.bytes;
    reinterpret_cast<std::int32_t*>(message + job.row.ids)[index % top_k] = -1;
  }
  if (token >= x.shape[0]) return;

  __shared__ TokenRows to;
  to.find(routes, token, routes.room);
  const auto write = [&](std::size_t offset, int index, auto value) {
    for (int copy = 0; copy < to.count; ++copy) {
      reinterpret_cast<decltype(value)*>(job.messages + to.rows[copy] * job.row.bytes + offset)[index] =
          value;
    }
  };
  if (const int slot = threadIdx.x; slot < top_k) {
    const std::int64_t id = id_of(job.batch.topk_ids, token, slot);
    write(job.row.ids, slot, static_cast<std::int32_t>(routes.group_of(id) < 0 ? -1 : id));
    write(job.row.weights, slot, float_of(job.batch.topk_weights, token, slot));
  }
  if (!job.row.fp8) {
    const std::int64_t size = size_of(x.dtype);
    const auto* row =
        reinterpret_cast<const Unit*>(static_cast<const std::byte*>(x.data) + token * x.strides[0] * size);
    for (int unit = threadIdx.x; unit < hidden * size / sizeof(Unit); unit += kThreads)
      write(0, unit, row[unit]);
    return;
  }

  // A warp takes a block of 128 values.
  constexpr int kEach = kFp8Block / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  for (int block = threadIdx.x / kWarpSize; block * kFp8Block < hidden; block += kThreads / kWarpSize) {
    const int column = block * kFp8Block + lane * kEach;
    float values[kEach];
    float largest = 0;
    for (int i = 0; i < kEach; ++i) {
      values[i] = column + i < hidden ? float_of(x, token, column + i) : 0;
      largest = fmaxf(largest, fabsf(values[i]));
    }
    // Floats that are not negative are ordered as their bits.
    const float scale = fp8_scale(__uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(largest))));
    Packed<std::uint8_t, kEach> codes;
    for (int i = 0; i < kEach; ++i) codes.values[i] = E4M3::encode(values[i] / scale);
    if (column < hidden) write(0, column / kEach, codes);
    if (lane == 0) write(job.row.scales, block, scale);
  }
}

// A block takes a row. It may run past the row's end, into the padding that both sides have.
__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Expand job) {
  const std::byte* message = job.messages + blockIdx.x * job.row.bytes;
  for (int column = threadIdx.x * kVector; column < job.x.shape[1]; column += kThreads * kVector) {
    const auto codes = *reinterpret_cast<const Packed<std::uint8_t, kVector>*>(message + column);
    const float scale = reinterpret_cast<const float*>(message + job.row.scales)[column / kFp8Block];
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = E4M3::decode(codes.values[i]) * scale;
    store(job.x, blockIdx.x, column, values);
  }
}

// A block takes a token. Each thread writes only the columns that it read, so y may be x or the addend.
template <int kCount>
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ Sum job) {
  const Batch& batch = job.batch;
  const std::int64_t token = blockIdx.x;
  __shared__ TokenRows from;
  from.find(job.routes, token, job.terms_in_group * job.routes.room);
  const IdRange identity = job.identity_ids;
  float share = 0;
  for (int slot = 0; identity.count > 0 && slot < batch.topk_ids.shape[1]; ++slot) {
    const std::int64_t id = id_of(batch.topk_ids, token, slot);
    if (id >= identity.first && id < identity.first + identity.count)
      share += float_of(batch.topk_weights, token, slot);
  }
  for (int column = threadIdx.x * kCount; column < batch.y.shape[1]; column += kThreads * kCount) {
    float sums[kCount] = {};
    if (batch.addend.rank > 0) add(batch.addend, token, column, 1, sums);
    for (int group = 0; group < from.count; ++group) {
      for (int term = 0; term < job.terms_in_group; ++term) {
        add(job.terms, from.rows[group] + term * job.routes.room, column, 1, sums);
      }
    }
    if (share != 0) add(batch.x, token, column, share, sums);
    for (float& sum : sums) sum = from.lost ? nanf("") : sum;
    store(batch.y, token, column, sums);
  }
}

__global__ void flag_kernel(volatile int* flag, int value) { *flag = value; }

template <typename Job>
void launch(void (*kernel)(Job), dim3 grid, int threads, const Site& site, const Job& job) {
  if (grid.x == 0) return;
  const cuda::DeviceGuard guard(site.device.index);
  kernel<<<grid, threads, 0, static_cast<cudaStream_t>(site.stream)>>>(job);
  cuda::check(cudaGetLastError(), "launching a kernel of the exchange");
}

class CudaRowOps final : public RowOps {
 public:
  void assign(Device device, const Assign& job, const Execution& execution) const override {
    launch(assign_kernel, dim3(job.routes.groups(), job.chunks.parts), kAssignThreads,
           {device, execution.stream}, job);
  }

  void pack(Device device, const Pack& job, const Execution& execution) const override {
    launch(cuda::has_aligned_rows(job.batch.x) ? pack_kernel<uint4> : pack_kernel<std::uint16_t>,
           dim3(std::max(job.batch.tokens(), job.padded_rows)), kThreads, {device, execution.stream}, job);
  }

  void expand(Device device, const Expand& job, const Execution& execution) const override {
    launch(expand_kernel, dim3(job.x.shape[0]), kThreads, {device, execution.stream}, job);
  }

  void sum(Device device, const Sum& job, const Execution& execution) const override {
    const Batch& batch = job.batch;
    const auto is_aligned = [](const TensorView& matrix) {
      return !matrix.given() || cuda::has_aligned_rows(matrix);
    };
    const bool aligned = batch.y.shape[1] % kVector == 0 && is_aligned(batch.x) && is_aligned(batch.y) &&
                         is_aligned(batch.addend);
    launch(aligned ? sum_kernel<kVector> : sum_kernel<1>, dim3(batch.y.shape[0]), kThreads,
           {device, execution.stream}, job);
  }

  void copy(const Site& site, void* destination, const void* source, std::size_t bytes) const override {
    if (cuda::capture_id(site.device.index, site.stream)) {
      throw Unsupported("a CUDA graph cannot wait for the host, so its exchange needs NCCL and a capacity");
    }
    const cuda::DeviceGuard guard(site.device.index);
    const auto stream = static_cast<cudaStream_t>(site.stream);
    cuda::check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream),
                "copying for the exchange");
    cuda::check(cudaStreamSynchronize(stream), "waiting for the exchange");
  }
};

}  // namespace

const RowOps& cuda_row_ops() {
  static const CudaRowOps instance;
  return instance;
}

void set_flag_from_gpu(int* flag, int value, void* stream) noexcept {
  flag_kernel<<<1, 1, 0, static_cast<cudaStream_t>(stream)>>>(flag, value);
}

}  // namespace moekit::parallel
