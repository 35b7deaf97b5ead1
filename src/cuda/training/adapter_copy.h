#pragma once

#include "cuda/gemm_extras.h"
#include "cuda/training/rows.h"
#include "layer/arena.h"

namespace moekit::cuda::training {

// Turns adapters into further inputs of a GEMM. One that does not lie as the GEMM's weights do is copied,
// but only for the experts that have rows.
class Extender {
 public:
  static void* take_room(Arena& arena, const LayerSpec& spec, int max_rank);

  Extender(const SortedSlots& sorted, void* room, void* stream)
      : sorted_(sorted), room_(room), stream_(stream) {}

  // `gate`, which need not be given, and `up` are [experts, outputs, rank]. The result lasts until the next.
  [[nodiscard]] Extension extension(const Rows& thin, const TensorView& gate, const TensorView& up,
                                    WeightLayout layout) const;

 private:
  SortedSlots sorted_;
  void* room_;
  void* stream_;
};

}  // namespace moekit::cuda::training
