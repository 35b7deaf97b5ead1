#pragma once

#include "cuda/element.cuh"

// A thread's tensor-core sums, as [group of 16 weight rows][sum]. For each 8 tokens there are four: with
// r = lane / 4 and t = 2·(lane % 4), those of (r, t), (r, t + 1), (r + 8, t) and (r + 8, t + 1).
namespace moekit::cuda {

// Calls visit(sum, group of rows, whether it is of the upper row, its index).
template <int kGroups, int kCount, typename Visit>
__device__ void for_each_sum(float (&sums)[kGroups][kCount], Visit visit) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) visit(sums[group][index], group, index / 2 % 2, index);
  }
}

// Calls update(sum, value(group, upper)), asking for each row's value once.
template <int kGroups, int kCount, typename Value, typename Update>
__device__ void update_rows(float (&sums)[kGroups][kCount], Value value, Update update) {
  float values[kGroups][2];
#pragma unroll
  for (int row = 0; row < 2 * kGroups; ++row) values[row / 2][row % 2] = value(row / 2, row % 2);
  for_each_sum(sums, [&](float& sum, int group, int upper, int) { update(sum, values[group][upper]); });
}

template <int kGroups, int kCount, typename Scale>
__device__ void scale_rows(float (&sums)[kGroups][kCount], Scale scale) {
  update_rows(sums, scale, [](float& sum, float factor) { sum = __fmul_rn(sum, factor); });
}

// From a list with a scale for each token, those of this thread's two among the `eighth`-th 8.
__device__ inline float2 scales_of_tokens(const float* scales, int eighth) {
  return *reinterpret_cast<const float2*>(scales + 8 * eighth + threadIdx.x % 4 * 2);
}

template <int kGroups, int kCount>
__device__ void scale_tokens(float (&sums)[kGroups][kCount], const float* scales) {
#pragma unroll
  for (int index = 0; index < kCount; index += 4) {
    const float2 pair = scales_of_tokens(scales, index / 4);
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) sums[i / 4][index + i % 4] *= i % 2 == 0 ? pair.x : pair.y;
  }
}

}  // namespace moekit::cuda
