#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/block_pass.h"
#include "cuda/slots.h"
#include "cuda/token_tiles.h"
#include "layer/arena.h"
#include "moekit/sort.h"

namespace moekit::cuda {

struct SortOutputs {
  int* offsets = nullptr;  // optional
  int* positions = nullptr;
  // `rows.slots` is always written; the tiles only if `tile_rows` is not 0.
  TokenTiles rows{};
  int tile_rows = 0;
  // An expert's rows are cut at multiples of this, which divides `tile_rows`.
  int tile_step = kTileRowStep;
  // Optional: kMostStripes counts to clear.
  unsigned* stripe_progress = nullptr;
};

// The ints of scratch memory that `sort_slots` needs.
std::size_t sort_scratch_ints(int experts, std::int64_t slots);

// Room for a sort and its results, with tiles of any size.
struct SortWorkspace {
  TokenTiles tiles;
  int* positions;
  int* scratch;

  static SortWorkspace take(Arena& arena, int experts, std::int64_t slots) {
    return {.tiles = {.tiles = arena.take<TokenTile>(most_token_tiles(experts, slots, kTileRowStep)),
                      .count = arena.take<int>(1),
                      .slots = arena.take<int>(slots)},
            .positions = arena.take<int>(slots),
            .scratch = arena.take<int>(sort_scratch_ints(experts, slots))};
  }
};

inline constexpr int kSortCounters = 2;

// A stable counting sort on the current GPU. A long one takes two launches, unless it is given kSortCounters
// zeroed counters, which it leaves so. The pass shares its launch, or follows if it needs the positions.
void sort_slots(const Slots& slots, const SortOutputs& outputs, int* scratch, void* stream,
                unsigned* counters = nullptr, const BlockPass& pass = {});

std::size_t sort_workspace_bytes(int experts, std::int64_t slots);
void sort_by_expert(int device_index, IdRange experts, const SortTensors& tensors,
                    const Execution& execution);

}  // namespace moekit::cuda
