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

// Where a lane reads the first 16 inputs of 16 tokens, from their first line.
__device__ inline std::uint32_t token_fragment_offset() {
  const unsigned lane = threadIdx.x % kWarpSize;
  return swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
}

// The same place in a swizzled line, `steps` times 16 elements on. It must lie in the line's first 16.
__device__ inline std::uint32_t along_line(std::uint32_t address, int steps) {
  return address ^ steps * 2 * kChunkBytes;
}

// sums[16 weight rows, 16 tokens] += weights[16, 16]·tokens[16, 16]ᵀ
template <typename T>
__device__ void multiply_fragments(float* sums, const Fragment& weights, const Fragment& tokens) {
  mma<T>(sums, weights, tokens[0], tokens[1]);
  mma<T>(sums + 4, weights, tokens[2], tokens[3]);
}

}  // namespace moekit::cuda::sm80
