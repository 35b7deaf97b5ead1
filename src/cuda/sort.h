#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/slots.h"
#include "cuda/token_tiles.h"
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

// A stable counting sort on the current GPU.
void sort_slots(const Slots& slots, const SortOutputs& outputs, int* scratch, void* stream);

std::size_t sort_workspace_bytes(int experts, std::int64_t slots);
void sort_by_expert(int device_index, IdRange experts, const SortTensors& tensors,
                    const Execution& execution);

}  // namespace moekit::cuda
