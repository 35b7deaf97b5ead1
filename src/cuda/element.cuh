#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "moekit/tensor.h"

// Conversions between fp32 and the types that tensors are stored in.
namespace moekit::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::fp32
                                  : std::is_same_v<T, __half> ? DType::fp16
                                                              : DType::bf16;

// A lane's part of a 16×16 tensor-core operand. With r = lane / 4 and k = 2·(lane % 4), its registers hold
// the pairs at (r, k), (r + 8, k), (r, k + 8) and (r + 8, k + 8).
using Fragment = std::uint32_t[4];

// Adjacent elements that move in one instruction.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Packed {
  T values[kCount];
};

__device__ inline float load_float(const void* data, DType type, std::int64_t index) {
  if (type == DType::bf16) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
  if (type == DType::fp16) return __half2float(static_cast<const __half*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

__device__ inline void store_float(void* data, DType type, std::int64_t index, float value) {
  if (type == DType::bf16) {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  } else if (type == DType::fp16) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

__device__ inline std::int64_t load_integer(const void* data, DType type, std::int64_t index) {
  if (type == DType::int64) return static_cast<const std::int64_t*>(data)[index];
  return static_cast<const std::int32_t*>(data)[index];
}

// Rounds two values to the 16-bit type T, the first into the low half.
template <typename T>
__device__ std::uint32_t round_pair(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T, int kCount>
__device__ void write_rounded(T* destination, const float (&values)[kCount]) {
  if constexpr (sizeof(T) == 2 && kCount % 2 == 0) {
    Packed<std::uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) pairs.values[i / 2] = round_pair<T>(values[i], values[i + 1]);
    *reinterpret_cast<decltype(pairs)*>(destination) = pairs;
  } else {
    Packed<T, kCount> rounded;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rounded.values[i] = static_cast<T>(values[i]);
    *reinterpret_cast<decltype(rounded)*>(destination) = rounded;
  }
}

}  // namespace moekit::cuda
