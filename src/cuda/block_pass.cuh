#pragma once

#include "cuda/block_pass.h"
#include "cuda/quantizing.cuh"

namespace moekit::cuda {

template <typename T>
__device__ void quantize_blocks(const BlockPass& work, unsigned index) {
  constexpr int kThreadValues = BlockPass::kThreadValues;
  constexpr int kBlockLanes = kInputBlock / kThreadValues;
  const InputPass& pass = work.pass;
  const unsigned blocks_per_row = ceil_div(pass.depth, kInputBlock);
  const unsigned block = index * (blockDim.x / kBlockLanes) + threadIdx.x / kBlockLanes;
  const std::int64_t row = block / blocks_per_row;
  const int column = block % blocks_per_row * kInputBlock + threadIdx.x % kBlockLanes * kThreadValues;
  const bool in_range = row < pass.row_count && column < pass.depth;

  uint4 halves[2] = {};
  if (in_range) {
    const auto* source = reinterpret_cast<const uint4*>(static_cast<const T*>(pass.source) +
                                                        row * pass.source_stride + column);
    halves[0] = source[0];
    halves[1] = source[1];
  }
  const std::uint32_t pairs[] = {halves[0].x, halves[0].y, halves[0].z, halves[0].w,
                                 halves[1].x, halves[1].y, halves[1].z, halves[1].w};
  unsigned largest = largest_bits(pairs);
#pragma unroll
  for (int lanes = 1; lanes < kBlockLanes; lanes *= 2)
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
  if (!in_range) return;

  const BlockQuantizer<T> quantizer(pass.format, largest);
  const uint4 codes = {quantizer.codes(pairs[0], pairs[1]), quantizer.codes(pairs[2], pairs[3]),
                       quantizer.codes(pairs[4], pairs[5]), quantizer.codes(pairs[6], pairs[7])};
  const auto write = [&](std::int64_t to) {
    if (column % kInputBlock == 0)
      pass.scales[to * pass.scales_per_row + column / kInputBlock] = quantizer.scale();
    *reinterpret_cast<uint4*>(static_cast<unsigned char*>(pass.values) + to * work.values_stride + column) =
        codes;
  };
  if (work.positions == nullptr) return write(row);
  for (int choice = 0; choice < work.top_k; ++choice) {
    const int position = work.positions[row * work.top_k + choice];
    if (position >= 0) write(position);
  }
}

// The work of the `index`-th of the pass's blocks of threads.
__device__ inline void run_block_pass(const BlockPass& work, unsigned index) {
  if (work.pass.source_type == DType::fp16) return quantize_blocks<__half>(work, index);
  quantize_blocks<__nv_bfloat16>(work, index);
}

}  // namespace moekit::cuda
