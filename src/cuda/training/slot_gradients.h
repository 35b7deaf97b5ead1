#pragma once

#include "cuda/training/rows.h"

// The parts of the backward pass that treat each slot by itself. Letters are those of training_backend.h.
namespace moekit::cuda::training {

// All matrices are of `type`, with a sorted row for each slot and no gaps. Null ones are skipped.
struct ActivationGradient {
  SortedSlots sorted;
  Activation activation;
  DType type;
  bool weight_on_input;
  // Of the columns of dz and q.
  PartOrder order;
  SumTaps taps;
  // Without it, only p is written.
  const void* g;

  void* p;
  void* dz;
  void* q;
  // For each row, ⟨g, act(saved)⟩.
  float* dots;
};

void differentiate_activation(const ActivationGradient& work, void* stream);

// Writes dw for all slots. A live slot gets ⟨u, x⟩ if u is given, and otherwise its dot plus ⟨dy, b2⟩.
struct RoutingGradient {
  SortedSlots sorted;
  IdRange identity_ids;
  Rows x;
  Rows dy;
  // [sorted rows, dot_parts]
  const float* dots;
  int dot_parts;
  const void* u;
  TensorView bias;
  MutableTensorView dw;
};

void differentiate_routing_weights(const RoutingGradient& work, void* stream);

}  // namespace moekit::cuda::training
