#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "moekit/plan.h"
#include "moekit/routing.h"

namespace moekit {

// A dense MLP that every token takes, beside the routed experts.
struct SharedExpert {
  int inter = 0;
  Activation activation{};
  // Its output is multiplied by σ(shared_gate·x).
  bool gated = false;
  // By default that of the routed experts, whose io type it always has.
  std::optional<Format> format{};
  // These two are its own, as in LayerFields.
  InputFormat input_format = InputFormat::plain;
  bool transforms_inputs = false;

  bool operator==(const SharedExpert&) const = default;
};

// A whole MoE block: router, routed experts, and any shared expert and latent projections.
struct BlockSpec {
  // The width of x and y. If the block is latent, the routed experts work at `experts.hidden` instead.
  int hidden = 0;
  // Its `experts` and `top_k` include `routing.fused_shared`.
  LayerFields experts{};
  Routing routing{};
  std::optional<SharedExpert> shared{};
  bool latent = false;
  // If set, the routed sum is RMS-normalised before `latent_out` (Kimi K3).
  std::optional<float> latent_norm_epsilon{};
  // If set, the router reads rmsnorm(input)·hidden^−½ ⊙ `router_input_scale` (Gemma 4).
  std::optional<float> router_norm_epsilon{};

  // The width of the logits: the routed experts and the identity ones.
  [[nodiscard]] int router_outputs() const {
    return experts.experts - routing.fused_shared + experts.identity_ids.count;
  }
  void validate() const;
  bool operator==(const BlockSpec&) const = default;
};

struct Linear {
  TensorView weight{};  // [out, in]
  TensorView bias{};    // [out]; optional
};

// Whatever the block lacks is not given. `experts` and `shared` have their specs' formats; the other
// float tensors may be of any float type.
struct BlockWeights {
  Linear router{};
  TensorView selection_bias{};      // [router outputs]
  TensorView expert_scale{};        // [router outputs]
  TensorView expert_table{};        // [vocabulary, top_k]: routes by token id
  TensorView router_input_scale{};  // [hidden]
  ExpertWeights experts{};
  ExpertWeights shared{};    // as a layer of one expert
  TensorView shared_gate{};  // [1, hidden]; also gates fused shared experts
  Linear latent_in{};
  Linear latent_out{};
  TensorView latent_norm{};  // [latent width]
};

struct BlockBatch {
  TensorView x{};             // [tokens, hidden]
  MutableTensorView y{};      // [tokens, hidden]; must not overlap x
  TensorView router_input{};  // [tokens, hidden], if the router does not read x
  TensorView token_ids{};     // [tokens], with `expert_table`
};

// The tactics that ran the first chunk. `shared` is empty if there is no separate shared expert.
struct BlockKernels {
  std::string_view experts;
  std::string_view shared;
};

// A whole block, ready to run on one device, with the same promises as Plan.
class BlockPlan {
 public:
  BlockPlan(const BlockSpec& spec, Device device, const PlanOptions& options = {});
  BlockPlan(BlockPlan&&) noexcept;
  BlockPlan& operator=(BlockPlan&&) noexcept;
  ~BlockPlan();

  [[nodiscard]] std::size_t workspace_bytes() const;
  BlockKernels run(const BlockWeights& weights, const BlockBatch& batch, const Execution& execution) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moekit
