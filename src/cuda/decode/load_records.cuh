#pragma once

#include "cuda/decode/weight_maps.h"
#include "cuda/packed_layout.h"
#include "cuda/sm90/tma.cuh"

namespace moekit::cuda::decode {

// See record_map.
__device__ inline void load_records(const void* destination, const CUtensorMap& map, unsigned row, int slab,
                                    int expert, sm90::Barrier& barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(row / kBoxRows % 2), "r"(slab), "r"(row / kRecordRows), "r"(expert),
      "r"(barrier.address()), "l"(policy)
      : "memory");
}

}  // namespace moekit::cuda::decode
