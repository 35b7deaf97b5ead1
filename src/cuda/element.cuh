#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "moekit/tensor.h"

// Reads and writes one element of device memory whose type is known only at run time.
namespace moekit::cuda {

__device__ __forceinline__ float load_float(const void* data, DType type, std::int64_t index) {
  if (type == DType::bf16) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
  if (type == DType::fp16) return __half2float(static_cast<const __half*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

__device__ __forceinline__ void store_float(void* data, DType type, std::int64_t index, float value) {
  if (type == DType::bf16) {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  } else if (type == DType::fp16) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

__device__ __forceinline__ std::int64_t load_integer(const void* data, DType type, std::int64_t index) {
  if (type == DType::int64) return static_cast<const std::int64_t*>(data)[index];
  return static_cast<const std::int32_t*>(data)[index];
}

}  // namespace moekit::cuda
