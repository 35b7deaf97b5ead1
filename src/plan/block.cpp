#include "moekit/block.h"

#include <algorithm>
#include <cmath>

#include "layer/arena.h"
#include "layer/block_spec.h"
#include "layer/fail.h"
#include "plan/chunks.h"
#include "plan/dense.h"

namespace moekit {
namespace {

// What one chunk keeps in the workspace. A tensor that the block has no use for is not given.
struct Scratch {
  void* for_experts = nullptr;
  MutableTensorView router_input;
  MutableTensorView logits;
  MutableTensorView topk_ids;
  MutableTensorView topk_weights;
  MutableTensorView gate_logits;
  MutableTensorView gate_ids;
  MutableTensorView gate_weights;
  MutableTensorView latent;
};

// The routing of a shared expert that has no gate: every token takes expert 0, with weight 1.
class UnitRouting {
 public:
  UnitRouting() = default;
  UnitRouting(Device device, std::int64_t tokens)
      : ids_(device, tokens * sizeof(std::int32_t)), weights_(device, tokens * sizeof(float)) {
    ids_.fill(0);
    weights_.upload(std::vector<float>(tokens, 1).data(), weights_.size());
  }

  [[nodiscard]] TensorView ids(std::int64_t tokens) const { return {ids_.data(), DType::int32, {tokens, 1}}; }
  [[nodiscard]] TensorView weights(std::int64_t tokens) const {
    return {weights_.data(), DType::fp32, {tokens, 1}};
  }

 private:
  Buffer ids_;
  Buffer weights_;
};

// Routing among one expert by this rule gives id 0 and weight σ(logit).
constexpr Routing kSigmoidGate{.top_k = 1, .scoring = Routing::Scoring::sigmoid, .renormalize = false};

BlockBatch slice(const BlockBatch& batch, std::int64_t first, std::int64_t count) {
  return {batch.x.slice(0, first, count), batch.y.slice(0, first, count),
          batch.router_input.slice(0, first, count), batch.token_ids.slice(0, first, count)};
}

}  // namespace

struct BlockPlan::State {
  BlockSpec spec;
  Device device;
  Chunks chunks;
  Plan routed;
  bool batch_invariant;
  std::optional<Plan> shared{};
  UnitRouting unit_routing{};

  Scratch lay_out(Arena& arena, std::int64_t tokens) const {
    const auto matrix = [&](bool needed, DType type, std::int64_t width) {
      return needed ? MutableTensorView(arena.take(tokens * width * size_of(type)), type, {tokens, width})
                    : MutableTensorView();
    };
    const bool gated = spec.shared && spec.shared->gated;
    // The two plans run one after the other, so they share their workspace.
    const std::size_t expert_bytes =
        std::max(routed.workspace_bytes(tokens), shared ? shared->workspace_bytes(tokens) : 0);
    return {.for_experts = arena.take(expert_bytes),
            .router_input = matrix(spec.router_norm_epsilon.has_value(), DType::fp32, spec.hidden),
            .logits = matrix(true, DType::fp32, spec.router_outputs()),
            .topk_ids = matrix(true, DType::int32, spec.experts.top_k),
            .topk_weights = matrix(true, DType::fp32, spec.experts.top_k),
            .gate_logits = matrix(gated || spec.routing.fused_shared > 0, DType::fp32, 1),
            .gate_ids = matrix(gated, DType::int32, 1),
            .gate_weights = matrix(gated, DType::fp32, 1),
            .latent = matrix(spec.latent, routed.spec().io_type(), spec.experts.hidden)};
  }

  void project(LinearTensors tensors, const Execution& execution) const {
    tensors.batch_invariant = batch_invariant;
    linear(device, tensors, execution);
  }

  void choose_experts(const BlockWeights& weights, const BlockBatch& batch, const Scratch& scratch,
                      const Execution& execution) const {
    TensorView input = batch.router_input.given() ? batch.router_input : batch.x;
    if (spec.router_norm_epsilon) {
      const float scale = 1 / std::sqrt(static_cast<float>(spec.hidden));
      rms_norm(device,
               {input, weights.router_input_scale, scratch.router_input, *spec.router_norm_epsilon, scale},
               execution);
      input = scratch.router_input;
    }
    project({.x = input, .weight = weights.router.weight, .bias = weights.router.bias, .y = scratch.logits},
            execution);
    RouteTensors tensors{.logits = scratch.logits,
                         .topk_ids = scratch.topk_ids,
                         .topk_weights = scratch.topk_weights,
                         .selection_bias = weights.selection_bias,
                         .expert_scale = weights.expert_scale,
                         .token_ids = batch.token_ids,
                         .expert_table = weights.expert_table};
    if (weights.shared_gate.given()) {
      project({.x = batch.x, .weight = weights.shared_gate, .y = scratch.gate_logits}, execution);
      if (!shared) tensors.shared_gate_logits = {scratch.gate_logits.data, DType::fp32, {batch.x.shape[0]}};
    }
    route(device, spec.routing, tensors, execution);
  }

  std::string_view run_shared(const BlockWeights& weights, const BlockBatch& batch, const Scratch& scratch,
                              const Execution& execution) const {
    if (!weights.shared_gate.given()) {
      const std::int64_t tokens = batch.x.shape[0];
      return shared->run(weights.shared,
                         {batch.x, unit_routing.ids(tokens), unit_routing.weights(tokens), batch.y},
                         execution);
    }
    route(device, kSigmoidGate, {scratch.gate_logits, scratch.gate_ids, scratch.gate_weights}, execution);
    return shared->run(weights.shared, {batch.x, scratch.gate_ids, scratch.gate_weights, batch.y}, execution);
  }

  // Adds to the shared expert's output, if there is one.
  std::string_view run_routed(const BlockWeights& weights, const BlockBatch& batch, const Scratch& scratch,
                              const Execution& execution) const {
    const TensorView addend = shared ? TensorView(batch.y) : TensorView();
    if (!spec.latent) {
      return routed.run(weights.experts, {batch.x, scratch.topk_ids, scratch.topk_weights, batch.y, addend},
                        execution);
    }
    const MutableTensorView& latent = scratch.latent;
    project({batch.x, weights.latent_in.weight, weights.latent_in.bias, {}, latent}, execution);
    const std::string_view tactic =
        routed.run(weights.experts, {latent, scratch.topk_ids, scratch.topk_weights, latent}, execution);
    if (spec.latent_norm_epsilon) {
      rms_norm(device, {latent, weights.latent_norm, latent, *spec.latent_norm_epsilon}, execution);
    }
    project({latent, weights.latent_out.weight, weights.latent_out.bias, addend, batch.y}, execution);
    return tactic;
  }

  BlockKernels run_chunk(const BlockWeights& weights, const BlockBatch& batch, Execution execution) const {
    Arena arena(execution.workspace);
    const Scratch scratch = lay_out(arena, batch.x.shape[0]);
    execution.workspace = scratch.for_experts;
    choose_experts(weights, batch, scratch, execution);
    BlockKernels kernels;
    if (shared) kernels.shared = run_shared(weights, batch, scratch, execution);
    kernels.experts = run_routed(weights, batch, scratch, execution);
    return kernels;
  }
};

BlockPlan::BlockPlan(const BlockSpec& spec, Device device, const PlanOptions& options) {
  spec.validate();
  const Chunks chunks(options);
  PlanOptions one_chunk = options;
  one_chunk.max_tokens = chunks.longest();
  state_ = std::make_unique<State>(
      State{spec, device, chunks, Plan(LayerSpec(spec.experts), device, one_chunk), options.batch_invariant});
  if (!spec.shared) return;
  state_->shared.emplace(shared_layer(spec), device, one_chunk);
  if (!spec.shared->gated) state_->unit_routing = UnitRouting(device, chunks.longest());
}

BlockPlan::BlockPlan(BlockPlan&&) noexcept = default;
BlockPlan& BlockPlan::operator=(BlockPlan&&) noexcept = default;
BlockPlan::~BlockPlan() = default;

std::size_t BlockPlan::workspace_bytes() const {
  Arena arena;
  state_->lay_out(arena, state_->chunks.longest());
  return arena.bytes();
}

BlockKernels BlockPlan::run(const BlockWeights& weights, const BlockBatch& batch,
                            const Execution& execution) const {
  check_block_weights(state_->spec, weights);
  check_block_batch(state_->spec, batch);
  const std::int64_t tokens = batch.x.shape[0];
  const std::int64_t length = state_->chunks.length_for(tokens);
  if (tokens > 0 && execution.workspace == nullptr) {
    fail("the run needs a workspace of {} bytes, got a null pointer", workspace_bytes());
  }
  // The first chunk runs even if it is empty, so that every call is checked alike and names its kernels.
  const BlockKernels kernels = state_->run_chunk(weights, slice(batch, 0, length), execution);
  for (std::int64_t first = length; first < tokens; first += length) {
    state_->run_chunk(weights, slice(batch, first, std::min(length, tokens - first)), execution);
  }
  return kernels;
}

}  // namespace moekit
