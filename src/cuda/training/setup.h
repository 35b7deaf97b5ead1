#pragma once

#include "cuda/counters.h"
#include "cuda/training/gemm_kernels.h"
#include "layer/arena.h"
#include "layer/training_backend.h"

namespace moekit::cuda::training {

// What all calls of one plan share.
struct Setup {
  LayerSpec spec;
  int max_rank;
  bool batch_invariant;
  GemmKernels gemms;
  int multiprocessors;
  Counters next_ticket;
  // The sm90 kernels, if they take the spec. They save for a forward kernel that has no taps.
  std::unique_ptr<Executor> saver;

  // GEMM 1's: gate and up, or up alone.
  [[nodiscard]] int parts() const { return spec->activation.gated() ? 2 : 1; }

  // What is saved has a row for each sorted row.
  [[nodiscard]] SumTaps taps(void* saved) const {
    const auto part = static_cast<int>(saved_part_bytes(spec) / size_of(spec.io_type()));
    return {.saved = saved, .up_offset = (parts() - 1) * part, .stride = parts() * part};
  }

  // Takes a row of `columns` values for each slot.
  [[nodiscard]] std::byte* take_rows(Arena& arena, std::int64_t tokens, std::int64_t columns) const {
    return arena.take(tokens * spec->top_k * columns * size_of(spec.io_type()));
  }

  // The spec with which `combine` weighs live rows or not, and adds identity slots or not.
  [[nodiscard]] LayerSpec combining(bool weighs, bool adds_identity) const {
    LayerFields fields = *spec;
    fields.weight_on_input = !weighs;
    if (!adds_identity) fields.identity_ids = {};
    return LayerSpec(fields);
  }
};

}  // namespace moekit::cuda::training
