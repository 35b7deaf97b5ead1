#pragma once

#include "cuda/executor.h"
#include "cuda/sort.h"
#include "cuda/training/rows.h"
#include "layer/arena.h"

namespace moekit::cuda::training {

// Room for the sort of one call. It is stable, so every call with the same ids gets the same rows.
class Sorting {
 public:
  Sorting(Arena& arena, const LayerSpec& spec, std::int64_t tokens) {
    const std::int64_t slots = tokens * spec->top_k;
    sorted_.tiles = {.tiles = arena.take<TokenTile>(most_token_tiles(spec->experts, slots, kTileRowStep)),
                     .count = arena.take<int>(1),
                     .slots = arena.take<int>(slots)};
    sorted_.offsets = arena.take<int>(spec->experts + 1);
    sorted_.positions = arena.take<int>(slots);
    scratch_ = arena.take<int>(sort_scratch_ints(spec->experts, slots));
  }

  [[nodiscard]] SortedSlots run(const Slots& slots, const GpuExecutor::Tiling& tiling, void* stream) const {
    SortedSlots sorted = sorted_;
    sorted.slots = slots;
    sorted.tile_rows = tiling.tile_rows;
    sorted.tiles.capacity = most_token_tiles(sorted.experts(), slots.count, tiling.tile_rows);
    sort_slots(slots,
               {.offsets = sorted.offsets,
                .positions = sorted.positions,
                .rows = sorted.tiles,
                .tile_rows = tiling.tile_rows,
                .tile_step = tiling.tile_step},
               scratch_, stream);
    return sorted;
  }

 private:
  SortedSlots sorted_;
  int* scratch_;
};

}  // namespace moekit::cuda::training
