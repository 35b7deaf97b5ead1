#pragma once

#include "cuda/slots.h"
#include "cuda/stripes.h"
#include "moekit/batch.h"

namespace moekit::cuda {

// The experts' output rows, [slots, hidden], in y's type.
struct ExpertRows {
  const void* data = nullptr;
  // Each slot's row, or −1. If null, a slot's row is its own number.
  const int* positions = nullptr;
  Stripes stripes{};
  // Nothing reads them later, so the combine may tell L2 not to write them to memory.
  bool disposable = false;
};

// Weights each token's rows and sums them into y, in slot order. It must follow a chained kernel, since it
// reads the routing and the positions before that one has ended.
void combine(const LayerSpec& spec, const Batch& batch, const Slots& slots, const ExpertRows& rows,
             void* stream);

}  // namespace moekit::cuda
