#pragma once

#include "cuda/element.cuh"
#include "cuda/slots.h"

namespace moekit::cuda::training {

// The 16-bit values of one 16-byte access.
inline constexpr int kVector = 8;

// A count of 1 takes any float type. Any other takes aligned 16-bit values.
template <int kCount>
__device__ void load_floats(const void* data, DType type, std::int64_t index, float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    values[0] = load_float(data, type, index);
  } else {
    const auto pairs =
        *reinterpret_cast<const Packed<std::uint32_t, kCount / 2>*>(static_cast<const __half*>(data) + index);
    const auto widen = [&](auto value_of) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = value_of(pairs.values[i / 2] >> i % 2 * 16);
    };
    if (type == DType::bf16) return widen([](std::uint32_t bits) { return __uint_as_float(bits << 16); });
    widen([](std::uint32_t bits) { return __half2float(__ushort_as_half(bits)); });
  }
}

template <int kCount>
__device__ void store_floats(void* data, DType type, std::int64_t index, const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    store_float(data, type, index, values[0]);
  } else if (type == DType::bf16) {
    write_rounded(static_cast<__nv_bfloat16*>(data) + index, values);
  } else {
    write_rounded(static_cast<__half*>(data) + index, values);
  }
}

__device__ inline float routing_weight(const Slots& slots, int slot) {
  return load_float(slots.weights, slots.weights_type, slots.index_of(slot, slots.weights_stride));
}

// Over each aligned run of kLanes lanes, which all get the sum.
template <int kLanes = kWarpSize>
__device__ float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

}  // namespace moekit::cuda::training
