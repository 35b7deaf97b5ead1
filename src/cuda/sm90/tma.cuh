#pragma once

#include <cuda.h>

#include "cuda/sm90/barriers.cuh"

namespace moekit::cuda::sm90 {

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// For data that is read once, so that it does not push what is reused out of L2.
__device__ inline std::uint64_t evict_first_policy() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline std::uint64_t evict_normal_policy() {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Copies one box. What lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
__device__ inline void load_box(std::uint32_t destination, const CUtensorMap& map, int3 corner,
                                Barrier& barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "l"(policy)
      : "memory");
}

__device__ inline void load_bytes(std::uint32_t destination, const void* source, int bytes, Barrier& barrier,
                                  std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

}  // namespace moekit::cuda::sm90
