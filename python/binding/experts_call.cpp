#include "experts_call.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <functional>
#include <mutex>
#include <tuple>

#include "arguments.h"
#include "layer/check.h"
#include "quantized_weights.h"
#include "stored_weights.h"
#include "torch_calls.h"

namespace moekit::python {

ExpertsCall::ExpertsCall(ExpertsTensors&& given, const ExpertsOptions& options)
    : tensors(std::move(given)),
      chunk_tokens(options.chunk_tokens.value_or(kDefaultChunkTokens)),
      batch_invariant(options.batch_invariant) {
  on_behalf_of(kFusedExperts, [&] { describe(options); });
}

void ExpertsCall::describe(const ExpertsOptions& options) {
  for (Array* matrix : {&tensors.x, &tensors.topk_ids, &tensors.topk_weights, &tensors.addend})
    make_columns_adjacent(*matrix);
  const Arguments arguments("x", tensors.x);
  batch.x = arguments.view("x", tensors.x);
  batch.topk_ids = arguments.view("topk_ids", tensors.topk_ids);
  batch.topk_weights = arguments.view("topk_weights", tensors.topk_weights);
  batch.addend = arguments.view("addend", tensors.addend);
  const StoredWeights stored{
      .gate_up = {arguments.view("w_gate_up", tensors.w_gate_up),
                  arguments.view("b_gate_up", tensors.b_gate_up)},
      .up = {arguments.view("w_gate_up[1]", tensors.w_up), arguments.view("b_gate_up[1]", tensors.b_up)},
      .down = {arguments.view("w_down", tensors.w_down), arguments.view("b_down", tensors.b_down)},
      .transposed = options.transposed,
      .order = options.interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first};
  if (batch.x.rank != 2) fail("x must be [tokens, hidden], got {}", batch.x.shape_text());
  if (batch.topk_ids.rank != 2) {
    fail("topk_ids must be [{}, top_k], got {}", batch.tokens(), batch.topk_ids.shape_text());
  }
  check_range("the width of topk_ids", batch.topk_ids.shape[1], 1, kMaxTopK);

  LayerFields fields{.top_k = static_cast<int>(batch.topk_ids.shape[1]),
                     .activation = Activation::parse(options.activation),
                     .first_expert = as_int("first_expert", options.first_expert),
                     .identity_ids = {as_int("identity_ids", options.first_identity),
                                      as_int("identity_ids", options.identity_count)},
                     .weight_on_input = options.weight_on_input};
  if (options.format) {
    weights = describe_quantized(arguments, stored, tensors.extras, options, batch.x, fields);
  } else {
    stored.describe(batch.x, fields);
    weights = stored.views(fields.activation);
  }
  stream = current_stream(tensors.x);
  cached = &cached_plan(LayerSpec(fields), arguments.device(), stream, options.tactic.value_or(""),
                        chunk_tokens, batch_invariant);
  y = empty_matrix(tensors.x, batch.tokens(), fields.hidden);
  batch.y = arguments.view("y", y);
}

void ExpertsCall::run() const {
  CachedPlan& chosen = on_behalf_of(
      kFusedExperts, [&] { return std::ref(plan_to_run(*cached, stream, weights, batch, chunk_tokens)); });
  const Workspace workspace(y, chosen.plan.workspace_bytes(batch.tokens()), stream);
  const bool on_gpu = plan().device().kind == Device::Kind::cuda;
  const Execution execution{
      .workspace = workspace.data(), .stream = stream, .threads = on_gpu ? 0 : thread_count()};
  const nb::gil_scoped_release unlocked;
  std::unique_lock lock(chosen.enqueuing, std::defer_lock);
  if (on_gpu) lock.lock();
  last_kernel = on_behalf_of(kFusedExperts, [&] { return chosen.plan.run(weights, batch, execution); });
}

nb::tuple ExpertsCall::choice() const {
  const TacticChoice choice = on_behalf_of(kFusedExperts, [&] { return plan().explain(weights, batch); });
  return nb::make_tuple(choice.kernel, name_of(choice.origin), choice.reason);
}

// A tactic that takes the spec may still refuse these strides.
std::optional<std::string> ExpertsCall::refusal(const TacticInfo& tactic) const {
  if (tactic.refusal) return tactic.refusal;
  if (batch_invariant && !tactic.batch_invariant) return "it is not batch-invariant";
  try {
    std::ignore = cached_plan(plan().spec(), plan().device(), stream, tactic.name, chunk_tokens)
                      .plan.tactic_for(weights, batch);
    return std::nullopt;
  } catch (const Unsupported& error) {
    return error.what();
  }
}

nb::dict ExpertsCall::tactics() const {
  nb::dict refusals;
  for (const TacticInfo& tactic : list_tactics(plan().spec(), plan().device())) {
    refusals[tactic.name.c_str()] = refusal(tactic);
  }
  return refusals;
}

}  // namespace moekit::python
