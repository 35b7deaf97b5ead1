#pragma once

#include "layer/training_backend.h"

namespace moekit::cpu {

// What the CPU's forward pass saves: a row for each sorted slot, with the gate's part first.
template <typename Void>
struct SavedRows {
  // Each is [slots, inter]. Neither is given if nothing is saved, nor the gate if the activation has none.
  BasicTensorView<Void> gate;
  BasicTensorView<Void> up;

  SavedRows(const LayerSpec& spec, Void* saved, std::int64_t tokens) {
    if (saved == nullptr) return;
    const std::int64_t part = saved_part_bytes(spec) / size_of(spec.io_type());
    const std::int64_t parts = spec->activation.gated() ? 2 : 1;
    const BasicTensorView<Void> rows(saved, spec.io_type(), {tokens * spec->top_k, parts * part});
    if (spec->activation.gated()) gate = rows.slice(1, 0, spec->inter);
    up = rows.slice(1, (parts - 1) * part, spec->inter);
  }
};

}  // namespace moekit::cpu
