#include "moekit/weights.h"

#include "layer/fail.h"

namespace moekit {

ExpertWeights ExpertWeights::fused(const Projection& gate_up, const Projection& down, GateUpOrder order) {
  const TensorView& weight = gate_up.weight;
  const TensorView& bias = gate_up.bias;
  if (weight.rank != 3 || weight.shape[1] % 2 != 0) {
    fail("the gate_up weight must be [experts, 2·inter, hidden], got {}", weight.shape_text());
  }
  if (bias.given() && (bias.rank != 2 || bias.shape[1] != weight.shape[1])) {
    fail("the gate_up bias must be [{}, {}], got {}", weight.shape[0], weight.shape[1], bias.shape_text());
  }
  const std::int64_t inter = weight.shape[1] / 2;
  const bool interleaved = order == GateUpOrder::interleaved;
  const auto rows_from = [&](std::int64_t first) {
    const int step = interleaved ? 2 : 1;
    return Projection{weight.slice(1, first, inter, step), bias.slice(1, first, inter, step)};
  };
  return {.gate = rows_from(0), .up = rows_from(interleaved ? 1 : inter), .down = down};
}

}  // namespace moekit
