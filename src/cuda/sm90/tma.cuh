#pragma once

#include <cuda.h>

#include "cuda/sm90/barriers.cuh"
#include "cuda/sm90/tensor_map.h"
#include "cuda/token_tiles.h"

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

// The same, into both blocks of a cluster, each with its own barrier.
__device__ inline void load_box_for_both(std::uint32_t destination, const CUtensorMap& map, int3 corner,
                                         Barrier& barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(destination),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier.address()), "h"(std::uint16_t{3}),
      "l"(policy)
      : "memory");
}

__device__ inline void prefetch_box(const CUtensorMap& map, int3 corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(corner.x),
               "r"(corner.y), "r"(corner.z)
               : "memory");
}

__device__ inline void store_box(const CUtensorMap& map, int3 corner, std::uint32_t source,
                                 std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::
          "l"(&map),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(source), "l"(policy)
      : "memory");
}

// Where a box of a tile_rows_map starts, if it is to end with a tile's rows.
struct TileCorner {
  int column;
  int row;
  int end_row;
};

__device__ inline TileCorner corner_in_tile(const TokenTile& tile, int column, int row) {
  return {column, kTileEdge - tile.rows + row, tile.first_row + tile.rows};
}

__device__ inline void load_box(std::uint32_t destination, const CUtensorMap& map, TileCorner corner,
                                Barrier& barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.end_row), "r"(kTileEdge),
      "r"(barrier.address()), "l"(policy)
      : "memory");
}

__device__ inline void store_box(const CUtensorMap& map, TileCorner corner, std::uint32_t source,
                                 std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
      "r"(corner.column), "r"(corner.row), "r"(corner.end_row), "r"(kTileEdge), "r"(source), "l"(policy)
      : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

template <int kPendingGroups>
__device__ void wait_until_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPendingGroups) : "memory");
}

__device__ inline void wait_until_stored() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Lets TMA read the global memory that this thread has seen written.
__device__ inline void publish_global_to_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

__device__ inline void prefetch_bytes(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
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
