#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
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

namespace moekit::python {
namespace {

using namespace nb::literals;

// The arguments are flat and positional, since each Python object made on the way would add to every call.
ExpertsCall prepare(const Array& x, const Array& w_gate_up, const Array& w_down, const Array& topk_ids,
                    const Array& topk_weights, const Array& y, const Array& addend, const Array& b_gate_up,
                    const Array& b_down, const Array& w_up, const Array& b_up, std::string_view activation,
                    bool transposed, bool interleaved, bool weight_on_input, std::int64_t first_expert,
                    std::int64_t first_identity, std::int64_t identity_count, std::string_view tactic,
                    std::int64_t chunk_tokens, std::uintptr_t stream, const QuantizedArguments* quantized,
                    bool batch_invariant) {
  return on_behalf_of(kFusedExperts, [&] {
    const Arguments arguments("x", x);
    const Batch batch{.x = arguments.view("x", x),
                      .topk_ids = arguments.view("topk_ids", topk_ids),
                      .topk_weights = arguments.view("topk_weights", topk_weights),
                      .y = arguments.view("y", y),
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
    if (quantized == nullptr) stored.describe(batch.x, fields);
    const ExpertWeights weights = quantized == nullptr
                                      ? stored.views(fields.activation)
                                      : describe_quantized(arguments, stored, *quantized, batch.x, fields);
    return ExpertsCall{&cached_plan(LayerSpec(fields), arguments.device(), as_pointer(stream), tactic,
                                    chunk_tokens, batch_invariant),
                       weights,
                       batch,
                       as_pointer(stream),
                       chunk_tokens,
                       batch_invariant,
                       {x.owner, w_gate_up.owner, w_down.owner, topk_ids.owner, topk_weights.owner, y.owner,
                        addend.owner, b_gate_up.owner, b_down.owner, w_up.owner, b_up.owner,
                        quantized == nullptr ? nb::object() : nb::find(quantized)}};
  });
}

QuantizedArguments quantized_arguments(std::string_view format, std::string_view input_format,
                                       const std::array<int, 3 * kLayoutSize>& layouts,
                                       const nb::sequence& tensors) {
  return on_behalf_of(kFusedExperts, [&] {
    QuantizedArguments result{parse_format(format), parse_input_format(input_format), layouts, {}};
    std::size_t index = 0;
    for (const nb::handle tensor : tensors) {
      if (!result.tensors.at(index++).load(tensor))
        throw nb::type_error("fused_experts: scales must be tensors");
    }
    return result;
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

void ExpertsCall::run(std::uintptr_t workspace, int threads) const {
  std::unique_lock lock(cached->enqueuing, std::defer_lock);
  if (plan().device().kind == Device::Kind::cuda) lock.lock();
  last_kernel = on_behalf_of(kFusedExperts, [&] {
    return plan().run(weights, batch,
                      {.workspace = as_pointer(workspace), .stream = stream, .threads = threads});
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
      .def("run", &ExpertsCall::run, nb::call_guard<nb::gil_scoped_release>())
      .def("layer", [](const ExpertsCall& call) { return call.plan().spec().describe(); })
      .def("choice", &ExpertsCall::choice)
      .def("tactics", &ExpertsCall::tactics);
  const nb::class_<QuantizedArguments> opaque(module, "QuantizedArguments");
  module.def("quantized_arguments", &quantized_arguments);
  module.def("prepare_experts", &prepare, "x"_a, "w_gate_up"_a, "w_down"_a, "topk_ids"_a, "topk_weights"_a,
             "y"_a, "addend"_a.none(), "b_gate_up"_a.none(), "b_down"_a.none(), "w_up"_a.none(),
             "b_up"_a.none(), "activation"_a, "transposed"_a, "interleaved"_a, "weight_on_input"_a,
             "first_expert"_a, "first_identity"_a, "identity_count"_a, "tactic"_a, "chunk_tokens"_a,
             "stream"_a, "quantized"_a.none(), "batch_invariant"_a = false);
  module.def("last_kernel", [] { return last_kernel; });
  module.def("activate", &activate_each);
  module.def("is_gated", [](std::string_view activation) { return Activation::parse(activation).gated(); });
  module.attr("default_chunk_tokens") = kDefaultChunkTokens;
}

}  // namespace moekit::python
