#include "cpu/sort.h"

#include <algorithm>

#include "layer/scalar.h"

namespace moekit::cpu {

void sort_by_expert(IdRange experts, const SortTensors& tensors) {
  const TensorView& ids = tensors.topk_ids;
  auto* offsets = static_cast<std::int32_t*>(tensors.offsets.data);
  auto* slots = static_cast<std::int32_t*>(tensors.slots.data);
  auto* positions = static_cast<std::int32_t*>(tensors.positions.data);

  // Count, keeping each slot's expert in `positions` until it is placed.
  std::fill_n(offsets, experts.count + 1, 0);
  std::int32_t slot_count = 0;
  for (std::int64_t token = 0; token < ids.shape[0]; ++token) {
    for (std::int64_t choice = 0; choice < ids.shape[1]; ++choice) {
      const std::int64_t id = load_integer(ids.data, ids.dtype, token * ids.strides[0] + choice);
      const bool live = id >= experts.first && id - experts.first < experts.count;
      positions[slot_count++] = live ? static_cast<std::int32_t>(id - experts.first) : -1;
      if (live) ++offsets[id - experts.first];
    }
  }
  // Place from the back, which turns each expert's end into its start.
  for (int expert = 1; expert <= experts.count; ++expert) offsets[expert] += offsets[expert - 1];
  std::fill(slots + offsets[experts.count], slots + slot_count, -1);
  for (std::int32_t slot = slot_count - 1; slot >= 0; --slot) {
    if (positions[slot] < 0) continue;
    positions[slot] = --offsets[positions[slot]];
    slots[positions[slot]] = slot;
  }
}

}  // namespace moekit::cpu
