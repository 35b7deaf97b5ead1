#pragma once

#include "cuda/sm90/barriers.cuh"

// How the two blocks of a cluster reach each other's shared memory.
namespace moekit::cuda::sm90 {

__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The place in block `rank` that matches one of this block's.
__device__ inline std::uint32_t address_in(int rank, std::uint32_t address) {
  std::uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
}

__device__ inline void arrive_in(int rank, Barrier& barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in(rank, barrier.address())),
               "r"(count)
               : "memory");
}

// The warp arrives once at each block's barrier, without a branch.
__device__ inline void arrive_in_both(Barrier& barrier) {
  const int lane = threadIdx.x % 32;
  asm volatile(
      "{\n\t.reg .pred sends;\n\t"
      "setp.lt.s32 sends, %1, 2;\n\t"
      "@sends mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(address_in(lane % 2, barrier.address())),
      "r"(lane)
      : "memory");
}

// Writes a word of block `rank`, whose barrier must expect those four bytes.
__device__ inline void send_word(int rank, unsigned& word, unsigned value, Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                   address_in(rank, shared_address(&word))),
               "r"(value), "r"(address_in(rank, barrier.address()))
               : "memory");
}

}  // namespace moekit::cuda::sm90
