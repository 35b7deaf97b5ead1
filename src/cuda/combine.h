#pragma once

#include "cuda/slots.h"
#include "moekit/batch.h"

namespace moekit::cuda {

// The experts' output rows, [slots, hidden], in y's type.
struct ExpertRows {
  const void* data = nullptr;
  // Each slot's row. If null, a slot's row is its own number.
  const int* positions = nullptr;
};

// Weights each token's rows and sums them into y, in slot order. It must follow a chained kernel, since it
// reads the routing before that one has ended.
void combine(const LayerSpec& spec, const Batch& batch, const Slots& slots, const ExpertRows& rows,
             void* stream);

}  // namespace moekit::cuda
