#pragma once

#include "moekit/spec.h"
#include "moekit/weights.h"

namespace moekit::python {

// The experts' weights as `fused_experts` takes them.
struct StoredWeights {
  // The gate alone if `up` is given, and the up projection alone if the activation has no gate.
  Projection gate_up{};
  Projection up{};
  Projection down{};
  // The matrices are [experts, in, out].
  bool transposed = false;
  GateUpOrder order = GateUpOrder::gate_first;

  // Throws if there is a pair, but no gate.
  [[nodiscard]] bool holds_both_halves(const Activation& activation) const;
  // Sets the sizes and the format of `fields`, whose activation must be set. Throws, with the Python
  // arguments' names, unless the tensors fit each other and `x`.
  void describe(const TensorView& x, LayerFields& fields) const;
  [[nodiscard]] ExpertWeights views(const Activation& activation) const;
};

}  // namespace moekit::python
