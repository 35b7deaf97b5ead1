#include "moekit/training.h"

#include <algorithm>
#include <vector>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/training_check.h"
#include "plan/backends.h"
#include "plan/packing.h"
#include "plan/training_backends.h"

namespace moekit {
namespace {

// A back end's kernels, prepared for whole batches.
struct Forward {
  std::string_view backend;
  std::vector<std::string> tactics;
  std::unique_ptr<Executor> executor;
};

std::vector<Forward> prepare_forwards(const LayerSpec& spec, Device device, const TrainingOptions& options) {
  const std::string_view wanted = std::string_view(options.tactic).substr(0, options.tactic.find('.'));
  std::vector<Forward> forwards;
  for (const Backend* backend : backends_for(device.kind)) {
    if (!wanted.empty() && wanted != backend->name()) continue;
    Forward forward{backend->name(), backend->tactics(), {}};
    bool usable = false;
    for (int tactic = 0; tactic < std::ssize(forward.tactics); ++tactic)
      usable = usable || !backend->refusal(tactic, spec, device);
    if (!usable) continue;
    forward.executor = backend->prepare(spec, device, std::max<std::int64_t>(options.max_tokens, 1));
    forwards.push_back(std::move(forward));
  }
  return forwards;
}

// The inference plan, which chooses the tactic. If the choice is free, there follows one for each back end,
// for adapters that the first choice refuses.
std::vector<Plan> prepare_choosers(const LayerSpec& spec, Device device, const TrainingOptions& options) {
  check_range("max_tokens", options.max_tokens, 0, kMaxChunkTokens);
  check_range("max_rank", options.max_rank, 0, kMaxAdapterRank);
  PlanOptions plan{
      .max_tokens = options.max_tokens, .tactic = options.tactic, .batch_invariant = options.batch_invariant};
  std::vector<Plan> choosers;
  choosers.emplace_back(spec, device, plan);
  if (options.max_rank == 0 || !options.tactic.empty()) return choosers;
  for (const TacticInfo& tactic : list_tactics(spec, device)) {
    const std::string backend = tactic.name.substr(0, tactic.name.find('.'));
    if (tactic.refusal || backend == plan.tactic || (options.batch_invariant && !tactic.batch_invariant))
      continue;
    plan.tactic = backend;
    plan.use_tables = false;
    choosers.emplace_back(spec, device, plan);
  }
  return choosers;
}

void require_workspace(const Execution& execution, std::size_t bytes) {
  if (execution.workspace == nullptr)
    fail("the run needs a workspace of {} bytes, got a null pointer", bytes);
}

}  // namespace

std::size_t saved_bytes_per_token(const LayerSpec& spec) {
  return spec->top_k * saved_part_bytes(spec) * (spec->activation.gated() ? 2 : 1);
}

struct TrainingPlan::State {
  TrainingOptions options;
  std::vector<Plan> choosers;
  std::vector<Forward> forwards{};
  std::unique_ptr<TrainingExecutor> training{};

  // From a name as Plan::run returns it.
  [[nodiscard]] std::pair<const Executor&, int> kernel_named(std::string_view name) const {
    name = tactic_in(name);
    const std::size_t dot = name.find('.');
    const Forward& forward = *std::ranges::find(forwards, name.substr(0, dot), &Forward::backend);
    const auto tactic = std::ranges::find(forward.tactics, name.substr(dot + 1));
    return {*forward.executor, static_cast<int>(tactic - forward.tactics.begin())};
  }
};

TrainingPlan::TrainingPlan(const LayerSpec& spec, Device device, const TrainingOptions& options)
    : state_(std::make_unique<State>(State{options, prepare_choosers(spec, device, options)})) {
  const TrainingBackend* backend = training_backend_for(device.kind);
  const std::optional<std::string> refusal = backend == nullptr ? "this build has no training kernels for it"
                                                                : backend->refusal(spec, device, options);
  if (refusal) fail<Unsupported>("cannot train {} on {}: {}", spec.describe(), device.name(), *refusal);
  state_->forwards = prepare_forwards(spec, device, options);
  state_->training = backend->prepare(spec, device, options);
}

TrainingPlan::TrainingPlan(TrainingPlan&&) noexcept = default;
TrainingPlan& TrainingPlan::operator=(TrainingPlan&&) noexcept = default;
TrainingPlan::~TrainingPlan() = default;

const LayerSpec& TrainingPlan::spec() const { return state_->choosers.front().spec(); }

Device TrainingPlan::device() const { return state_->choosers.front().device(); }

std::size_t TrainingPlan::forward_workspace_bytes(std::int64_t tokens) const {
  check_range("tokens", tokens, 0, state_->options.max_tokens);
  std::size_t bytes = 0;
  for (const Forward& forward : state_->forwards)
    bytes = std::max(bytes, state_->training->forward_workspace_bytes(*forward.executor, tokens));
  return bytes;
}

std::size_t TrainingPlan::backward_workspace_bytes(std::int64_t tokens) const {
  check_range("tokens", tokens, 0, state_->options.max_tokens);
  return state_->training->backward_workspace_bytes(tokens);
}

std::string_view TrainingPlan::forward(const ExpertWeights& weights, const Adapters& adapters,
                                       const Batch& batch, void* saved, const Execution& execution) const {
  check_adapters(spec(), adapters, state_->options.max_rank);
  check_saved(saved);
  std::string_view name;
  Refusal refusal;
  for (const Plan& chooser : state_->choosers) {
    try {
      name = chooser.tactic_for(weights, batch);
    } catch (const Unsupported&) {
      // One back end may refuse tensors that another has accepted.
      if (!refusal) throw;
      continue;
    }
    const auto [executor, tactic] = state_->kernel_named(name);
    const ForwardCall call{executor, tactic, weights, adapters, batch, saved};
    refusal = state_->training->refusal(call);
    if (refusal && adapters.given()) continue;
    if (refusal) break;
    if (batch.tokens() == 0) return name;
    require_workspace(execution, forward_workspace_bytes(batch.tokens()));
    state_->training->forward(call, execution);
    return name;
  }
  fail<Unsupported>("{} cannot train on these tensors: {}", name, refusal.value_or(""));
}

std::string_view TrainingPlan::backward(const ExpertWeights& weights, const Adapters& adapters,
                                        const BackwardBatch& batch, const Gradients& gradients,
                                        const Execution& execution) const {
  check_weights(spec(), weights);
  if (is_four_bit(spec()->format)) check_packing(spec(), device(), weights);
  check_adapters(spec(), adapters, state_->options.max_rank);
  check_backward_batch(spec(), batch);
  check_gradients(weights, adapters, batch, gradients);
  require_workspace(execution, backward_workspace_bytes(batch.tokens()));
  const BackwardCall call{weights, adapters, batch, gradients};
  if (const Refusal refusal = state_->training->refusal(call))
    fail<Unsupported>("the backward pass cannot run these tensors on {}: {}", device().name(), *refusal);
  return state_->training->backward(call, execution);
}

}  // namespace moekit
