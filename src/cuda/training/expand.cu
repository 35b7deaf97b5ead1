#include "cuda/training/expand.h"

#include "cuda/formats/fp4.cuh"
#include "cuda/launch.h"
#include "cuda/simt/weight_at.cuh"
#include "cuda/training/vectors.cuh"

namespace moekit::cuda::training {
namespace {

constexpr int kThreads = 256;
// In the quick kernels, a thread takes this many inputs of two rows, and a warp 16 rows of one record.
constexpr int kRun = 16;
constexpr int kWarpRows = 16;

struct Arguments : Expansion {
  int blocks_per_expert;
};

// The first tile of `expert` or of a later one.
__device__ int first_tile_of(const TokenTiles& tiles, int expert) {
  int low = 0;
  for (int high = *tiles.count; low < high;) {
    const int middle = (low + high) / 2;
    if (tiles.tiles[middle].expert < expert) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

__device__ void select_tiles(const Expansion& work) {
  const int first = first_tile_of(work.sorted.tiles, work.first_expert);
  const int count =
      first_tile_of(work.sorted.tiles, work.first_expert + static_cast<int>(work.result.shape[0])) - first;
  for (int index = threadIdx.x; index < count; index += kThreads) {
    TokenTile tile = work.sorted.tiles.tiles[first + index];
    tile.expert -= work.first_expert;
    work.tiles.tiles[index] = tile;
  }
  if (threadIdx.x == 0) *work.tiles.count = count;
}

// Calls visit(expert, the place of its matrix in the result, the block's index among that expert's).
template <typename Visit>
__device__ void with_own_expert(const Arguments& work, Visit visit) {
  wait_for_previous_kernel();
  if (blockIdx.x == 0) select_tiles(work);
  const int index = blockIdx.x / work.blocks_per_expert;
  const int expert = work.first_expert + index;
  if (work.sorted.offsets[expert] == work.sorted.offsets[expert + 1]) return;
  visit(expert, index * work.result.strides[0], blockIdx.x % work.blocks_per_expert);
}

// Plain weights whose rows have vectors: gate and up that lie apart.
__global__ void __launch_bounds__(kThreads) vector_kernel(const __grid_constant__ Arguments work) {
  with_own_expert(work, [&](int expert, std::int64_t start, unsigned block) {
    const std::int64_t index = (std::int64_t{block} * kThreads + threadIdx.x) * kVector;
    if (index >= work.result.strides[0]) return;
    const auto place = static_cast<int>(index / work.inputs);
    const Matrices& matrices = work.parts[work.order.part_at(place)];
    const auto* row = static_cast<const __half*>(matrices.weight) + expert * matrices.expert_stride +
                      work.order.output_at(place) * matrices.output_stride;
    *reinterpret_cast<uint4*>(static_cast<__half*>(work.result.data) + start + index) =
        *reinterpret_cast<const uint4*>(row + index % work.inputs);
  });
}

// A thread takes one weight.
__global__ void __launch_bounds__(kThreads) general_kernel(const __grid_constant__ Arguments work) {
  with_own_expert(work, [&](int expert, std::int64_t start, unsigned block) {
    const simt::Coding coding{work.format, work.inputs};
    const std::int64_t index = std::int64_t{block} * kThreads + threadIdx.x;
    if (index >= work.result.strides[0]) return;
    const auto place = static_cast<int>(index / work.inputs);
    const auto input = static_cast<int>(index % work.inputs);
    const Matrices& matrices = work.parts[work.order.part_at(place)];
    const int output = work.order.output_at(place);
    store_float(work.result.data, work.result.dtype, start + index,
                is_quantized(work.format) ? simt::weight_at<true>(coding, matrices, expert, output, input)
                                          : simt::weight_at<false>(coding, matrices, expert, output, input));
  });
}

// The codes' values, without zero point and scale, for kRun inputs of rows `output` and `output` + 8.
template <Format kFormat>
__device__ void read_values(const Expansion& work, const Matrices& matrices, int expert, int output,
                            int input, float (&values)[2][kRun]) {
  const auto* matrix = static_cast<const std::uint8_t*>(matrices.weight) + expert * matrices.expert_stride;
  if constexpr (is_four_bit(kFormat)) {
    const auto* words = reinterpret_cast<const std::uint32_t*>(
        matrix + PackedPlace(work.format, work.inputs, output, input).word_offset);
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const std::uint32_t word = words[4 * lane];
      constexpr std::uint32_t kUndo = both_halves(power_of_two<__nv_bfloat16>(126));
      Fragment pairs;
      if (kFormat != Format::int4) expand_fp4<__nv_bfloat16>(word, kUndo, kUndo, pairs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int pair = i / 2;
        values[pair % 2][pair / 2 * 8 + 2 * lane + i % 2] =
            kFormat == Format::int4 ? static_cast<float>(word >> packed_bit(kFormat, pair, i % 2, 0) & 0xF)
                                    : __uint_as_float(pairs[pair] >> i % 2 * 16 << 16);
      }
    }
  } else {
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const int row = min(output + 8 * upper, work.order.outputs_per_part - 1);
      const uint4 bytes = *reinterpret_cast<const uint4*>(matrix + row * matrices.output_stride + input);
      const std::uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        values[upper][i] = simt::code_value(kFormat, words[i / 4] >> i % 4 * 8 & 0xFF);
    }
  }
}

// kFormat stands for all formats with its codes.
template <Format kFormat>
__global__ void __launch_bounds__(kThreads) expand_kernel(const __grid_constant__ Arguments work) {
  with_own_expert(work, [&](int expert, std::int64_t start, unsigned block) {
    const PartOrder& order = work.order;
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned warp = block * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
    const unsigned across = ceil_div(work.inputs, kRecordDepth);
    const int part = static_cast<int>(warp / across & (order.parts - 1));
    const int output = static_cast<int>((warp / across >> (order.parts - 1)) * kWarpRows + lane / 4);
    const int input = static_cast<int>(warp % across * kRecordDepth + lane % 4 * kRun);
    if (output >= order.outputs_per_part || input >= work.inputs) return;
    const Matrices& matrices = work.parts[part];
    float values[2][kRun];
    read_values<kFormat>(work, matrices, expert, output, input, values);
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const int row = output + 8 * upper;
      if (row >= order.outputs_per_part) break;
      const simt::Scaling scaling =
          simt::scaling_at({work.format, work.inputs}, matrices, expert, row, input);
#pragma unroll
      for (int first = 0; first < kRun; first += kVector) {
        if (input + first >= work.inputs) break;
        float scaled[kVector];
#pragma unroll
        for (int i = 0; i < kVector; ++i)
          scaled[i] = (values[upper][first + i] - scaling.zero) * scaling.scale;
        store_floats(work.result.data, work.result.dtype,
                     start + order.place_of(part, row) * work.result.strides[1] + input + first, scaled);
      }
    }
  });
}

bool takes_whole_runs(const Expansion& work) {
  return work.regular && size_of(work.result.dtype) == 2 && work.inputs % kVector == 0 &&
         std::all_of(work.parts.begin(), work.parts.begin() + work.order.parts, [](const Matrices& part) {
           return part.grid.columns % kRun == 0 && part.grid.column_offset % kRun == 0;
         });
}

}  // namespace

void expand(const Expansion& expansion, void* stream) {
  auto* kernel = general_kernel;
  std::int64_t threads = expansion.result.strides[0];
  if (!is_quantized(expansion.format) && takes_whole_runs(expansion)) {
    kernel = vector_kernel;
    threads /= kVector;
  } else if (takes_whole_runs(expansion)) {
    const Format format = expansion.format;
    kernel = format == Format::int4   ? expand_kernel<Format::int4>
             : format == Format::int8 ? expand_kernel<Format::int8>
             : is_four_bit(format)    ? expand_kernel<Format::mxfp4>
                                      : expand_kernel<Format::fp8>;
    threads = std::int64_t{expansion.order.parts} * ceil_div(expansion.order.outputs_per_part, kWarpRows) *
              ceil_div(expansion.inputs, kRecordDepth) * kWarpSize;
  }
  const Arguments arguments{expansion, static_cast<int>(ceil_div(threads, kThreads))};
  launch_chained(kernel, {expansion.result.shape[0] * arguments.blocks_per_expert, kThreads}, arguments,
                 stream);
}

}  // namespace moekit::cuda::training
