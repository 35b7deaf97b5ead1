#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "arguments.h"
#include "bind.h"
#include "experts_call.h"
#include "layer/check.h"
#include "moekit/reference.h"
#include "plan_cache.h"
#include "quantized_weights.h"
#include "stored_weights.h"
#include "torch_calls.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

using Text = std::optional<std::string_view>;
using Layouts = std::array<int, 3 * kLayoutSize>;

QuantizedArguments quantized_arguments(std::string_view format, Text input_format, const Layouts& layouts,
                                       const nb::args& tensors) {
  QuantizedArguments result{
      parse_format(format), parse_input_format(input_format.value_or("plain")), layouts, {}};
  std::size_t index = 0;
  for (const nb::handle tensor : tensors) {
    if (!result.tensors.at(index++).load(tensor)) fail("scales and zero points must be tensors");
  }
  return result;
}

// Checks a call and allocates its output. It takes the operator's arguments as they are, since each line of
// Python on the way would add to every call.
std::pair<ExpertsCall, nb::object> prepare(const Array& given_x, const Array& w_gate_up, const Array& w_down,
                                           const Array& given_ids, const Array& given_weights,
                                           std::string_view activation, const Array& given_addend,
                                           const Array& b_gate_up, const Array& b_down, const Array& w_up,
                                           const Array& b_up, bool transposed, bool interleaved,
                                           bool weight_on_input, std::int64_t first_expert,
                                           std::int64_t first_identity, std::int64_t identity_count,
                                           Text tactic, std::optional<std::int64_t> given_chunk_tokens,
                                           bool batch_invariant, Text format, Text input_format,
                                           const std::optional<Layouts>& layouts, const nb::args& others) {
  return on_behalf_of(kFusedExperts, [&] {
    const Array x = with_adjacent_columns(given_x);
    const Array topk_ids = with_adjacent_columns(given_ids);
    const Array topk_weights = with_adjacent_columns(given_weights);
    const Array addend = with_adjacent_columns(given_addend);
    const Arguments arguments("x", x);
    Batch batch{.x = arguments.view("x", x),
                .topk_ids = arguments.view("topk_ids", topk_ids),
                .topk_weights = arguments.view("topk_weights", topk_weights),
                .addend = arguments.view("addend", addend)};
    const StoredWeights stored{
        .gate_up = {arguments.view("w_gate_up", w_gate_up), arguments.view("b_gate_up", b_gate_up)},
        .up = {arguments.view("w_gate_up[1]", w_up), arguments.view("b_gate_up[1]", b_up)},
        .down = {arguments.view("w_down", w_down), arguments.view("b_down", b_down)},
        .transposed = transposed,
        .order = interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first};
    if (batch.x.rank != 2) fail("x must be [tokens, hidden], got {}", batch.x.shape_text());
    if (batch.topk_ids.rank != 2) {
      fail("topk_ids must be [{}, top_k], got {}", batch.tokens(), batch.topk_ids.shape_text());
    }
    check_range("the width of topk_ids", batch.topk_ids.shape[1], 1, kMaxTopK);

    LayerFields fields{
        .top_k = static_cast<int>(batch.topk_ids.shape[1]),
        .activation = Activation::parse(activation),
        .first_expert = as_int("first_expert", first_expert),
        .identity_ids = {as_int("identity_ids", first_identity), as_int("identity_ids", identity_count)},
        .weight_on_input = weight_on_input};
    if (!format) stored.describe(batch.x, fields);
    const ExpertWeights weights =
        format ? describe_quantized(
                     arguments, stored,
                     quantized_arguments(*format, input_format, layouts.value_or(Layouts{}), others), batch.x,
                     fields)
               : stored.views(fields.activation);
    void* const stream = current_stream(x);
    const std::int64_t chunk_tokens = given_chunk_tokens.value_or(kDefaultChunkTokens);
    CachedPlan& plan = cached_plan(LayerSpec(fields), arguments.device(), stream, tactic.value_or(""),
                                   chunk_tokens, batch_invariant);
    const Array y = empty_matrix(x, batch.tokens(), fields.hidden);
    batch.y = arguments.view("y", y);
    return std::pair(
        ExpertsCall{&plan,
                    weights,
                    batch,
                    stream,
                    chunk_tokens,
                    batch_invariant,
                    y,
                    {x.owner, w_gate_up.owner, w_down.owner, topk_ids.owner, topk_weights.owner, addend.owner,
                     b_gate_up.owner, b_down.owner, w_up.owner, b_up.owner, others}},
        y.owner);
  });
}

std::vector<double> activate_each(std::string_view name, const std::vector<double>& gate,
                                  std::vector<double> up) {
  const Activation activation = Activation::parse(name);
  for (std::size_t index = 0; index < up.size(); ++index) {
    up[index] = reference::activate(activation, gate.at(index), up[index]);
  }
  return up;
}

}  // namespace

void ExpertsCall::run(int threads) const {
  CachedPlan& chosen = on_behalf_of(
      kFusedExperts, [&] { return std::ref(plan_to_run(*cached, stream, weights, batch, chunk_tokens)); });
  // The allocator reuses this on the same stream only, and keeps it for a graph that is being captured.
  const Array workspace = empty_bytes(y, chosen.plan.workspace_bytes(batch.tokens()));
  void* const start = Arguments("y", y).view("the workspace", workspace).data;
  const nb::gil_scoped_release unlocked;
  std::unique_lock lock(chosen.enqueuing, std::defer_lock);
  if (plan().device().kind == Device::Kind::cuda) lock.lock();
  last_kernel = on_behalf_of(kFusedExperts, [&] {
    return chosen.plan.run(weights, batch, {.workspace = start, .stream = stream, .threads = threads});
  });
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

void bind_experts(nb::module_& module) {
  nb::class_<ExpertsCall>(module, "ExpertsCall")
      .def("workspace_bytes",
           [](const ExpertsCall& call) { return call.plan().workspace_bytes(call.batch.tokens()); })
      .def("run", &ExpertsCall::run)
      .def("layer", [](const ExpertsCall& call) { return call.plan().spec().describe(); })
      .def("choice", &ExpertsCall::choice)
      .def("tactics", &ExpertsCall::tactics);
  // The dispatcher leaves out the last arguments where they have their defaults.
  const nb::object none = nb::none();
  module.def("prepare_experts", &prepare, "x"_a, "w_gate_up"_a, "w_down"_a, "topk_ids"_a, "topk_weights"_a,
             "activation"_a, "addend"_a.none() = none, "b_gate_up"_a.none() = none, "b_down"_a.none() = none,
             "w_up"_a.none() = none, "b_up"_a.none() = none, "transposed"_a = false, "interleaved"_a = false,
             "weight_on_input"_a = false, "first_expert"_a = 0, "first_identity"_a = 0,
             "identity_count"_a = 0, "tactic"_a.none() = none, "chunk_tokens"_a.none() = none,
             "batch_invariant"_a = false, "format"_a.none() = none, "input_format"_a.none() = none,
             "layouts"_a.none() = none, "others"_a);
  module.def("last_kernel", [] { return last_kernel; });
  module.def("activate", &activate_each);
  module.def("is_gated", [](std::string_view activation) { return Activation::parse(activation).gated(); });
}

}  // namespace moekit::python
