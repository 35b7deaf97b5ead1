#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "cuda/api.h"
#include "cuda/element.cuh"
#include "cuda/quantize.h"

namespace moekit::cuda {
namespace {

using quantizer::Job;
using quantizer::kPiece;
using quantizer::Place;
using quantizer::Range;

constexpr int kThreads = 256;
constexpr std::int64_t kMaxThreadBlocks = 1 << 30;
// With fewer pieces than this in a block, a warp or part of one takes it.
constexpr int kPiecesWorthAllThreads = 128;

// A team of threads takes one block of weights. It reads the block twice, the second time from the cache.
// `blockIdx.y` is the expert.
struct Arguments {
  Job job;
  int block_rows;
  int pieces_per_row;  // of a block
  int row_blocks;
  int column_blocks;
  int log2_team;
  // Neighbouring teams take neighbouring rows, which lie together in transposed weights.
  bool rows_first;
  // For each expert: the bits of the largest magnitude if that is needed or not finite, else 0.
  std::uint32_t* largest;
};

Arguments cut_into_blocks(const Job& job, int block_rows, int block_columns, std::uint32_t* largest) {
  const int pieces_per_row = block_columns / kPiece;
  const unsigned pieces = block_rows * pieces_per_row;
  const unsigned team =
      pieces >= kPiecesWorthAllThreads ? kThreads : std::min<unsigned>(std::bit_floor(pieces), kWarpSize);
  return {.job = job,
          .block_rows = block_rows,
          .pieces_per_row = pieces_per_row,
          .row_blocks = ceil_div(job.outputs(), block_rows),
          .column_blocks = ceil_div(job.inputs(), block_columns),
          .log2_team = std::countr_zero(team),
          .rows_first = job.weight.strides[1] < job.weight.strides[2],
          .largest = largest};
}

// Pads with zeros past the end of the row.
template <typename T>
__device__ void read_piece(const Job& job, const Place& first, float (&values)[kPiece]) {
  using Vector = Packed<T, 16 / sizeof(T)>;
  constexpr int kLanes = 16 / sizeof(T);
  const T* source = static_cast<const T*>(job.weight.data) + quantizer::offset_of(job.weight, first);
  const int count = job.inputs() - first.column;
  const std::int64_t stride = job.weight.strides[2];
  if (count >= kPiece && stride == 1 && reinterpret_cast<std::uintptr_t>(source) % sizeof(Vector) == 0) {
#pragma unroll
    for (int i = 0; i < kPiece; i += kLanes) {
      const uint4 bits = __ldg(reinterpret_cast<const uint4*>(source + i));
      Vector vector;
      memcpy(&vector, &bits, sizeof(bits));
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[i + lane] = static_cast<float>(vector.values[lane]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kPiece; ++i) values[i] = i < count ? static_cast<float>(source[i * stride]) : 0.0F;
}

__device__ void write_piece(const Job& job, const Place& first, const std::uint8_t (&codes)[kPiece]) {
  std::uint8_t* destination = job.codes_at(first);
  const int bytes = job.code_bytes(first);
  const auto address = reinterpret_cast<std::uintptr_t>(destination);
  const auto word = [&](int at) -> std::uint32_t {
    return codes[at] | codes[at + 1] << 8 | codes[at + 2] << 16 | std::uint32_t{codes[at + 3]} << 24;
  };
  if (bytes == 16 && address % 16 == 0) {
    *reinterpret_cast<uint4*>(destination) = {word(0), word(4), word(8), word(12)};
  } else if (bytes == 8 && address % 8 == 0) {
    *reinterpret_cast<uint2*>(destination) = {word(0), word(4)};
  } else {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (i < bytes) destination[i] = codes[i];
    }
  }
}

// A team past the last block gets one that lies outside the matrix, and so has no pieces.
__device__ Place block_of_team(const Arguments& arguments) {
  const std::int64_t team = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) >> arguments.log2_team;
  const int fastest = arguments.rows_first ? arguments.row_blocks : arguments.column_blocks;
  const auto major = static_cast<int>(team / fastest);
  const auto minor = static_cast<int>(team - std::int64_t{major} * fastest);
  return arguments.rows_first ? Place{blockIdx.y, minor, major} : Place{blockIdx.y, major, minor};
}

__device__ int team_member(const Arguments& arguments) {
  return threadIdx.x & ((1 << arguments.log2_team) - 1);
}

// Calls action(first weight, values) for this thread's pieces of a block.
template <typename T, typename Action>
__device__ void for_each_piece(const Arguments& arguments, const Place& block, const Action& action) {
  const int per_row = arguments.pieces_per_row;
  for (int piece = team_member(arguments); piece < arguments.block_rows * per_row;
       piece += 1 << arguments.log2_team) {
    const int row = arguments.block_rows == 1 ? 0 : piece / per_row;
    const Place first{block.expert, block.row * arguments.block_rows + row,
                      ((block.column - row) * per_row + piece) * kPiece};
    if (first.row >= arguments.job.outputs() || first.column >= arguments.job.inputs()) continue;
    float values[kPiece];
    read_piece<T>(arguments.job, first, values);
    action(first, values);
  }
}

// Every thread of the thread block calls it, once, and gets its team's range.
template <typename T>
__device__ Range range_of(const Arguments& arguments, const Place& block) {
  Range range;
  for_each_piece<T>(arguments, block, [&](const Place& /*first*/, const float(&values)[kPiece]) {
#pragma unroll
    for (const float value : values) range.add(value);
  });
  const int team = 1 << arguments.log2_team;
  for (int distance = 1; distance < min(team, kWarpSize); distance *= 2) {
    range.merge({__shfl_xor_sync(kWholeWarp, range.positive, distance),
                 __shfl_xor_sync(kWholeWarp, range.negative, distance)});
  }
  if (team <= kWarpSize) return range;
  __shared__ std::int32_t positive[kThreads / kWarpSize];
  __shared__ std::uint32_t negative[kThreads / kWarpSize];
  if (threadIdx.x % kWarpSize == 0) {
    positive[threadIdx.x / kWarpSize] = range.positive;
    negative[threadIdx.x / kWarpSize] = range.negative;
  }
  __syncthreads();
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) range.merge({positive[warp], negative[warp]});
  return range;
}

template <typename T>
__global__ __launch_bounds__(kThreads) void largest_kernel(const __grid_constant__ Arguments arguments) {
  const Range range = range_of<T>(arguments, block_of_team(arguments));
  if (team_member(arguments) == 0) atomicMax(&arguments.largest[blockIdx.y], range.largest_bits());
}

template <typename T>
__global__ __launch_bounds__(kThreads) void quantize_kernel(const __grid_constant__ Arguments arguments) {
  const Job& job = arguments.job;
  const Place block = block_of_team(arguments);
  const bool whole_matrix = quantizer::scales_whole_matrix(job.format);
  const Range range = job.format == Format::fp8_tensor ? Range() : range_of<T>(arguments, block);
  if (block.row >= arguments.row_blocks || block.column >= arguments.column_blocks) return;
  const bool leads = team_member(arguments) == 0;
  if (leads && !whole_matrix && !range.finite())
    atomicMax(&arguments.largest[blockIdx.y], range.largest_bits());
  const float largest = whole_matrix ? __uint_as_float(arguments.largest[blockIdx.y]) : 0;
  const quantizer::Scale scale = job.choose_scale(block, range, largest, leads);
  for_each_piece<T>(arguments, block, [&](const Place& first, const float(&values)[kPiece]) {
    std::uint8_t codes[kPiece] = {};
    job.encode(values, scale, codes);
    write_piece(job, first, codes);
  });
}

void launch(void (*kernel)(Arguments), const Arguments& arguments, cudaStream_t stream) {
  const std::int64_t threads = std::int64_t{arguments.row_blocks} * arguments.column_blocks
                               << arguments.log2_team;
  const dim3 grid(static_cast<unsigned>(ceil_div(threads, kThreads)),
                  static_cast<unsigned>(arguments.job.weight.shape[0]));
  kernel<<<grid, kThreads, 0, stream>>>(arguments);
  check(cudaGetLastError(), "launching the quantisation of weights");
}

template <typename T>
void launch_all(const Job& job, std::uint32_t* largest, cudaStream_t stream) {
  if (quantizer::scales_whole_matrix(job.format)) {
    launch(largest_kernel<T>, cut_into_blocks(job, 128, 256, largest), stream);
  }
  launch(quantize_kernel<T>, cut_into_blocks(job, job.block_rows(), job.block_columns(), largest), stream);
}

__global__ void dequantize_kernel(const Format format, const __grid_constant__ Projection quantized,
                                  const __grid_constant__ MutableTensorView weight) {
  const std::int64_t outputs = weight.shape[1];
  for (std::int64_t row = blockIdx.x; row < weight.shape[0] * outputs; row += gridDim.x) {
    Place place{row / outputs, static_cast<int>(row % outputs), static_cast<int>(threadIdx.x)};
    for (; place.column < weight.shape[2]; place.column += kThreads) {
      const float value = quantizer::BlockDecoder(format, quantized, place).decode(quantized.weight, place);
      store_float(weight.data, weight.dtype, quantizer::offset_of(weight, place), value);
    }
  }
}

}  // namespace

std::optional<std::int64_t> quantize(int device_index, const Job& job, void* stream) {
  const DeviceGuard guard(device_index);
  auto* const queue = static_cast<cudaStream_t>(stream);
  std::vector<std::uint32_t> largest(job.weight.shape[0]);
  const std::size_t bytes = largest.size() * sizeof(std::uint32_t);
  std::uint32_t* on_device = nullptr;
  check(cudaMalloc(&on_device, bytes), "allocating memory to quantise weights");
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner(on_device, cudaFree);
  check(cudaMemsetAsync(on_device, 0, bytes, queue), "clearing memory to quantise weights");
  if (job.weight.dtype == DType::fp32) {
    launch_all<float>(job, on_device, queue);
  } else if (job.weight.dtype == DType::fp16) {
    launch_all<__half>(job, on_device, queue);
  } else {
    launch_all<__nv_bfloat16>(job, on_device, queue);
  }
  check(cudaMemcpyAsync(largest.data(), on_device, bytes, cudaMemcpyDeviceToHost, queue),
        "quantising weights");
  check(cudaStreamSynchronize(queue), "quantising weights");
  for (std::size_t expert = 0; expert < largest.size(); ++expert) {
    if (!Range{static_cast<std::int32_t>(largest[expert])}.finite()) return expert;
  }
  return std::nullopt;
}

void dequantize(int device_index, Format format, const Projection& quantized, const MutableTensorView& weight,
                void* stream) {
  const DeviceGuard guard(device_index);
  auto* const queue = static_cast<cudaStream_t>(stream);
  const auto rows = static_cast<unsigned>(std::min(weight.shape[0] * weight.shape[1], kMaxThreadBlocks));
  dequantize_kernel<<<rows, kThreads, 0, queue>>>(format, quantized, weight);
  check(cudaGetLastError(), "launching the dequantisation of weights");
  check(cudaStreamSynchronize(queue), "dequantising weights");
}

}  // namespace moekit::cuda
