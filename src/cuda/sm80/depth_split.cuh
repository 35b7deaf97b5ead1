#pragma once

#include "cuda/counters.cuh"
#include "cuda/sm80/gemm.h"
#include "cuda/sm80/loaders.cuh"

namespace moekit::cuda::sm80 {

// The stages' worth of inputs that a block multiplies.
struct Steps {
  int first;
  int count;
};

__device__ inline Steps steps_of_part(int steps, int part, int parts) {
  const int first = steps * part / parts;
  return {first, steps * (part + 1) / parts - first};
}

// Passes on a block's staged sums. The last block of a tile to do so gets the sums of all, which it adds in
// the order of their parts, and returns true. No block waits for another.
template <int kRows>
__device__ bool add_parts(const BlockGemm& work, const TokenTile& tile, int weight_tile, float* staged) {
  constexpr int kLanes = kRows / 4;
  const DepthSplit& split = work.split;
  const int first_sum = (tile.first_row * work.gemm.weight_tiles(kRows) + weight_tile * tile.rows) * kLanes;
  float4* const passed = reinterpret_cast<float4*>(split.sums) + first_sum * split.parts;
  const int count = tile.rows * kLanes;
  const auto own = [&](int index) -> float4& {
    return reinterpret_cast<float4*>(staged + index / kLanes * StagedSums<kRows>::kStride)[index % kLanes];
  };
  for (int index = threadIdx.x; index < count; index += kThreads)
    passed[blockIdx.x % split.parts * count + index] = own(index);
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    release_writes();
    last = count_around(split.arrivals + blockIdx.x / split.parts, split.parts) == split.parts - 1;
    __threadfence();
  }
  if (__syncthreads_or(last) == 0) return false;

  for (int index = threadIdx.x; index < count; index += kThreads) {
    float4 parts[kMostParts];
#pragma unroll
    for (int part = 0; part < kMostParts; ++part)
      parts[part] = part < split.parts ? __ldcg(passed + part * count + index) : float4{};
    float4 sum{};
#pragma unroll
    for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    own(index) = sum;
  }
  __syncthreads();
  return true;
}

}  // namespace moekit::cuda::sm80
