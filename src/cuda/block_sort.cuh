#pragma once

#include "cuda/element.cuh"
#include "cuda/slots.h"
#include "cuda/token_tiles.h"
#include "layer/integer.h"

namespace moekit::cuda {

// Sorts a few slots in shared memory, a thread for each. Every block gets the same tiles in the same order.
template <int kCapacity>
class BlockSort {
 public:
  // The whole block calls it. Threads past kCapacity only wait for the end, so they may come later.
  __device__ TokenTiles run(const Slots& slots, int tile_rows) {
    if (threadIdx.x < kCapacity) sort(slots, tile_rows);
    __syncthreads();
    return {.tiles = tiles_, .count = &count_, .slots = slots_};
  }

 private:
  static __device__ void sync_sorters() { asm volatile("bar.sync 4, %0;" ::"n"(kCapacity) : "memory"); }

  __device__ void sort(const Slots& slots, int tile_rows) {
    const int slot = threadIdx.x;
    // As the largest key, a slot that is not live sorts last.
    const unsigned expert = slot < slots.count ? slots.expert_of(slot) : -1;
    experts_[slot] = expert;
    sync_sorters();

    int lower = 0;
    int equal = 0;
    int rank = 0;
    const bool live = static_cast<int>(expert) >= 0;
    for (int first = 0; live && first < slots.count; first += 4) {
      const auto others = *reinterpret_cast<const Packed<unsigned, 4>*>(&experts_[first]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        lower += others.values[i] < expert;
        equal += others.values[i] == expert;
        rank += others.values[i] == expert && first + i < slot;
      }
    }
    if (live) slots_[lower + rank] = slot;

    // The first slot of each tile writes it down.
    const bool leads = live && rank % tile_rows == 0;
    const unsigned leaders = __ballot_sync(kWholeWarp, leads);
    if (slot % kWarpSize == 0) warp_tiles_[slot / kWarpSize] = __popc(leaders);
    sync_sorters();
    int index = __popc(leaders & ((1U << slot % kWarpSize) - 1));
    int count = 0;
#pragma unroll
    for (int warp = 0; warp < kCapacity / kWarpSize; ++warp) {
      if (warp < slot / kWarpSize) index += warp_tiles_[warp];
      count += warp_tiles_[warp];
    }
    if (leads) tiles_[index] = {static_cast<int>(expert), lower + rank, min(tile_rows, equal - rank), equal};
    if (slot == 0) count_ = count;
  }

  TokenTile tiles_[kCapacity];
  alignas(16) unsigned experts_[kCapacity];
  int slots_[kCapacity];
  int warp_tiles_[kCapacity / kWarpSize];
  int count_;
};

template <>
class BlockSort<0> {};

using SortOfFewSlots = BlockSort<round_up(kSlotsSortedInBlock, kWarpSize)>;

}  // namespace moekit::cuda
