#pragma once

#include "cuda/element.cuh"

namespace moekit::cuda::sm90 {

// Writes four 8×8 matrices of 16-bit values to shared memory. Each lane gives the address of one row.
template <bool kTransposed>
__device__ void store_matrices(std::uint32_t address, const Fragment& pairs) {
#define MOEKIT_STMATRIX(mode)                                                                             \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])                                 \
               : "memory")
  if constexpr (kTransposed) {
    MOEKIT_STMATRIX(".trans");
  } else {
    MOEKIT_STMATRIX("");
  }
#undef MOEKIT_STMATRIX
}

}  // namespace moekit::cuda::sm90
