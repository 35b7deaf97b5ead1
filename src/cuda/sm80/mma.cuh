#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/element.cuh"

namespace moekit::cuda::sm80 {

// Four 8×8 matrices of 16-bit values. Each lane gives the address of one row.
template <bool kTransposed>
__device__ void load_matrices(Fragment& out, std::uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  }
}

// sums[16 weight rows, 8 tokens] += weights[16, 16]·tokens[8, 16]ᵀ
template <typename T>
__device__ void mma(float* sums, const Fragment& weights, std::uint32_t low, std::uint32_t high) {
#define MOEKIT_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(low), "r"(high))
  if constexpr (std::is_same_v<T, __half>) {
    MOEKIT_MMA("f16");
  } else {
    MOEKIT_MMA("bf16");
  }
#undef MOEKIT_MMA
}

// Adds one step of 16 inputs for kGroups groups of 16 weight rows and the `index`-th 16 tokens of the sums.
// `tokens` is the address of their first line.
template <typename T, int kGroups, int kCount, typename Weights>
__device__ void multiply_step(float (&sums)[kGroups][kCount], int index, std::uint32_t tokens, int step,
                              Weights weights) {
  const int lane = threadIdx.x % kWarpSize;
  Fragment x;
  load_matrices<false>(x, tokens + swizzled(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    mma<T>(&sums[group][8 * index], weights(group), x[0], x[1]);
    mma<T>(&sums[group][8 * index + 4], weights(group), x[2], x[3]);
  }
}

}  // namespace moekit::cuda::sm80
