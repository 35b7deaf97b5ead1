#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "layer/backend.h"
#include "layer/integer.h"
#include "moekit/training.h"

// What every device computes for a live slot. [v] rounds v to the type of x; all else is fp32. With the
// routing weight w, (f, h) is (1, w), or (w, 1) with `weight_on_input`. W1, B1, b1, z and dz span gate and
// up.
//
//   forward    t1 = [s1·A1·x]      z = f·(W1·x + B1·t1) + b1      saved = [z]      a = [act(z)]
//              t2 = [s2·A2·a]      row = [W2·a + B2·t2 + b2]      y = [addend + Σ h·row]
//   backward   d2 = [s2·dy·B2]     g = dy·W2 + d2·A2              dz = [h·g ⊙ act′(saved)]
//              d1 = [s1·dz·B1]     u = [dz·W1 + d1·A1]            dx = [Σ f·u], in slot order
//              dw = ⟨g, act(saved)⟩ + ⟨dy, b2⟩, or ⟨u, x⟩ with `weight_on_input`
//   summed over an expert's slots in a fixed order, then rounded, with p = [h·act(saved)] and q = [f·dz]:
//              dW2 = dy ⊗ p        db2 = h·dy      dB2 = dy ⊗ [s2·A2·p]      dA2 = d2 ⊗ p
//              dW1 = q ⊗ x         db1 = dz        dB1 = q ⊗ t1              dA1 = [f·d1] ⊗ x
//
// An identity slot adds w·dy to dx and has dw = ⟨dy, x⟩. Any other slot has dw = 0, whatever its w.
// Quantised inputs reach only W1 and W2 in the forward pass, and the backward pass goes straight through
// them. A device may also round g, a dequantised weight, an adapter's term, and a sum before that term
// joins it.
namespace moekit {

// Of the gate's part, or the up projection's, of a saved row. There is room for one row for each slot. Their
// order and the place of the parts are the device's choice, but follow from the spec and `topk_ids` alone.
inline std::int64_t saved_part_bytes(const LayerSpec& spec) {
  return round_up(std::int64_t{spec->inter} * size_of(spec.io_type()), std::int64_t{16});
}

struct ForwardCall {
  // The tactic that a Plan would run, which accepts the tensors. `executor` comes from one of the device's
  // back ends, prepared for chunks of TrainingOptions::max_tokens.
  const Executor& executor;
  int tactic;
  const ExpertWeights& weights;
  const Adapters& adapters;
  const Batch& batch;
  // Null to save nothing.
  void* saved;
};

struct BackwardCall {
  const ExpertWeights& weights;
  const Adapters& adapters;
  const BackwardBatch& batch;
  const Gradients& gradients;
};

// A device's training kernels, prepared for one spec. All tensors have been checked against the spec, and a
// call is a whole batch.
class TrainingExecutor {
 public:
  virtual ~TrainingExecutor() = default;

  // Neither falls as `tokens` rises. The first includes what `executor` needs.
  [[nodiscard]] virtual std::size_t forward_workspace_bytes(const Executor& executor,
                                                            std::int64_t tokens) const = 0;
  [[nodiscard]] virtual std::size_t backward_workspace_bytes(std::int64_t tokens) const = 0;

  // If a call with adapters is refused, the plan offers the preferred tactic of each back end in turn.
  [[nodiscard]] virtual Refusal refusal(const ForwardCall& /*call*/) const { return std::nullopt; }
  [[nodiscard]] virtual Refusal refusal(const BackwardCall& /*call*/) const { return std::nullopt; }

  // For at least one token.
  virtual void forward(const ForwardCall& call, const Execution& execution) const = 0;
  // Also for no tokens, where the weights' gradients are zeros. Returns a name that lives as long as this.
  virtual std::string_view backward(const BackwardCall& call, const Execution& execution) const = 0;
};

// One for each kind of device, listed in plan/training_backends.cpp.
class TrainingBackend {
 public:
  virtual ~TrainingBackend() = default;

  // Why the spec cannot be trained on the device, or nothing if it can.
  [[nodiscard]] virtual std::optional<std::string> refusal(const LayerSpec& spec, Device device,
                                                           const TrainingOptions& options) const = 0;
  [[nodiscard]] virtual std::unique_ptr<TrainingExecutor> prepare(const LayerSpec& spec, Device device,
                                                                  const TrainingOptions& options) const = 0;
};

}  // namespace moekit
