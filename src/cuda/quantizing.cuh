#pragma once

#include <cuda_fp8.h>

#include "cuda/element.cuh"
#include "moekit/format.h"

// The arithmetic of quantising inputs, shared so that every kernel rounds alike.
namespace moekit::cuda {

inline constexpr float kLargestE4m3 = 448;

// a / b, rounded as IEEE division does it for ordinary values. That one has a slow path that is a call.
struct Divisor {
  float value;
  float reciprocal;

  __device__ explicit Divisor(float divisor) : value(divisor) {
    reciprocal = __fdividef(1, divisor);
    // A scale too small to divide by gives zeros.
    reciprocal = fabsf(value) < 0x1p-126F ? 0 : fmaf(fmaf(-reciprocal, value, 1), reciprocal, reciprocal);
  }
  [[nodiscard]] __device__ float divide(float dividend) const {
    const float estimate = dividend * reciprocal;
    return isinf(estimate) ? estimate : divide_bounded(dividend);
  }
  // For a quotient that cannot overflow.
  [[nodiscard]] __device__ float divide_bounded(float dividend) const {
    const float estimate = dividend * reciprocal;
    return fmaf(fmaf(-estimate, value, dividend), reciprocal, estimate);
  }
};

__device__ inline float round_up_to_power_of_two(float value) {
  return __uint_as_float((min(__float_as_uint(value), 0x7F800000U) + 0x7FFFFF) & 0x7F800000);
}

__device__ inline std::uint16_t to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

template <typename T>
__device__ float2 widen_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return {__half2float(__ushort_as_half(pair)), __half2float(__ushort_as_half(pair >> 16))};
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

// The largest magnitude among pairs of 16-bit values. Their bits order them as their values do, and let a
// NaN win.
template <int kCount>
__device__ unsigned largest_bits(const std::uint32_t (&pairs)[kCount]) {
  std::uint32_t largest = 0;
#pragma unroll
  for (const std::uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
  return max(largest & 0xFFFF, largest >> 16);
}

// Turns a block of 16-bit values into E4M3 codes, for the formats fp8_block and fp8_block_e8m0.
template <typename T>
class BlockQuantizer {
 public:
  __device__ BlockQuantizer(InputFormat format, unsigned largest) : divisor_(scale_for(format, largest)) {}

  [[nodiscard]] __device__ float scale() const { return divisor_.value; }
  [[nodiscard]] __device__ std::uint32_t codes(std::uint32_t low_pair, std::uint32_t high_pair) const {
    return codes(low_pair) | codes(high_pair) << 16;
  }

 private:
  static __device__ float scale_for(InputFormat format, unsigned largest) {
    const float scale = Divisor(kLargestE4m3).divide(widen_pair<T>(largest).x);
    return format == InputFormat::fp8_block_e8m0 ? round_up_to_power_of_two(scale) : scale;
  }
  [[nodiscard]] __device__ std::uint32_t codes(std::uint32_t pair) const {
    const float2 values = widen_pair<T>(pair);
    return to_e4m3(divisor_.divide_bounded(values.x), divisor_.divide_bounded(values.y));
  }

  Divisor divisor_;
};

}  // namespace moekit::cuda
