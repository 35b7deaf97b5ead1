#pragma once

#include "cuda/executor.h"
#include "cuda/sort.h"
#include "cuda/training/rows.h"
#include "layer/arena.h"

namespace moekit::cuda::training {

// Room for the sort of one call. It is stable, so every call with the same ids gets the same rows.
class Sorting {
 public:
  Sorting(Arena& arena, const LayerSpec& spec, std::int64_t tokens)
      : workspace_(SortWorkspace::take(arena, spec->experts, tokens * spec->top_k)),
        offsets_(arena.take<int>(spec->experts + 1)) {}

  [[nodiscard]] SortedSlots run(const Slots& slots, const GpuExecutor::Tiling& tiling, void* stream) const {
    SortedSlots sorted{slots, workspace_.tiles, offsets_, workspace_.positions, tiling.tile_rows};
    sorted.tiles.capacity = most_token_tiles(sorted.experts(), slots.count, tiling.tile_rows);
    sort_slots(slots,
               {.offsets = sorted.offsets,
                .positions = sorted.positions,
                .rows = sorted.tiles,
                .tile_rows = tiling.tile_rows,
                .tile_step = tiling.tile_step},
               workspace_.scratch, stream);
    return sorted;
  }

 private:
  SortWorkspace workspace_;
  int* offsets_;
};

}  // namespace moekit::cuda::training
