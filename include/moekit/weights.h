#pragma once

#include <cstdint>

#include "moekit/tensor.h"

namespace moekit {

// One matrix for each expert. Views may have any strides, so stored layouts need no copy.
struct Projection {
  TensorView weight{};  // [experts, out, in]
  TensorView bias{};    // [experts, out]; optional
};

// Where the gate's and the up projection's rows lie in a tensor that holds both.
enum class GateUpOrder : std::uint8_t { gate_first, interleaved };

struct ExpertWeights {
  Projection gate{};  // [experts, inter, hidden]; not given if the activation has no gate
  Projection up{};    // [experts, inter, hidden]
  Projection down{};  // [experts, hidden, inter]

  // From `gate_up` [experts, 2·inter, hidden]. For weights stored [experts, in, out], pass
  // `view.transposed(1, 2)`.
  static ExpertWeights fused(const Projection& gate_up, const Projection& down,
                             GateUpOrder order = GateUpOrder::gate_first);
};

}  // namespace moekit
