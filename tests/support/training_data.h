#pragma once

#include <array>
#include <bitset>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/training.h"
#include "support/layer_data.h"

namespace moekit::test {

// The tensors that can have a gradient.
enum Part : std::uint8_t {
  kX,
  kTopkWeights,
  kGate,
  kUp,
  kDown,
  kGateBias,
  kUpBias,
  kDownBias,
  kGateUpA,
  kGateB,
  kUpB,
  kDownA,
  kDownB,
  kParts
};

template <typename T>
using PerPart = std::array<T, kParts>;

inline constexpr PerPart<std::string_view> kPartNames = {
    "x",         "topk_weights", "gate",   "up",   "down",   "gate bias", "up bias",
    "down bias", "gate_up_a",    "gate_b", "up_b", "down_a", "down_b"};

inline constexpr float kGateUpScale = 0.75F;
inline constexpr float kDownScale = 1.5F;

// One forward and one backward pass.
struct TrainingCase {
  LayerCase call{};
  // 0 leaves that projection without an adapter.
  int gate_up_rank = 0;
  int down_rank = 0;
  // Each B lies [out, rank, experts] in memory, as PEFT has it.
  bool experts_last = false;
  // The gradients to ask for, of those that the case has.
  std::bitset<kParts> wanted = ~0ULL;

  [[nodiscard]] std::string describe() const;
};

// The tensors of a case on one device. A second one holds the gradients, in the same layouts.
struct TrainingData {
  TrainingCase setup;
  LayerData layer;
  Tensor gate_up_a, gate_up_b, down_a, down_b, y_gradient;

  // Every tensor holds poison.
  TrainingData(const TrainingCase& training_case, Device device);
  static TrainingData drawn(const TrainingCase& training_case);
  [[nodiscard]] TrainingData copy_on(Device device) const;

  [[nodiscard]] Adapters adapters() const;
  [[nodiscard]] BackwardBatch backward_batch(const void* saved) const;
  // Quantised weights are their codes.
  [[nodiscard]] PerPart<TensorView> parts() const;
  // Those that `setup` wants gradients for, as places to write to.
  [[nodiscard]] PerPart<MutableTensorView> wanted_parts();
  [[nodiscard]] Gradients as_gradients();
  // What `parts` and `y_gradient` lie in.
  [[nodiscard]] std::vector<Tensor*> tensors();
  [[nodiscard]] std::vector<const Tensor*> tensors() const;
};

// The elements of a view of rank 2 or 3 on the host, in row-major order.
std::vector<double> elements_of(const TensorView& view);

}  // namespace moekit::test
