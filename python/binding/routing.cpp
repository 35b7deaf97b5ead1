#include "moekit/routing.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <optional>

#include "arguments.h"
#include "bind.h"
#include "moekit/sort.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

// A named method, with whatever the caller sets in place of its defaults.
Routing make_routing(std::int64_t experts, std::int64_t top_k, std::string_view method,
                     std::optional<bool> renormalize, float scale, std::int64_t groups,
                     std::optional<std::int64_t> kept_groups, std::optional<float> jitter,
                     std::int64_t fused_shared) {
  return on_behalf_of("route", [&] {
    if (groups > 1 && !kept_groups) fail("groups={} needs kept_groups", groups);
    Routing routing = Routing::method(method, as_int("top_k", top_k));
    routing.renormalize = renormalize.value_or(routing.renormalize);
    routing.scale = scale;
    routing.groups = as_int("groups", groups);
    routing.kept_groups = as_int("kept_groups", kept_groups.value_or(1));
    routing.jitter = jitter.value_or(routing.jitter);
    routing.fused_shared = as_int("fused_shared", fused_shared);
    routing.validate(as_int("experts", experts));
    return routing;
  });
}

void run_routing(const Routing& routing, const Array& logits, const Array& topk_ids,
                 const Array& topk_weights, const Array& selection_bias, const Array& expert_scale,
                 const Array& token_ids, const Array& expert_table, const Array& shared_gate_logits,
                 std::uintptr_t stream, int threads) {
  on_behalf_of("route", [&] {
    const Arguments arguments("logits", logits);
    const RouteTensors tensors{
        .logits = arguments.view("logits", logits),
        .topk_ids = arguments.view("topk_ids", topk_ids),
        .topk_weights = arguments.view("topk_weights", topk_weights),
        .selection_bias = arguments.view("selection_bias", selection_bias),
        .expert_scale = arguments.view("expert_scale", expert_scale),
        .token_ids = arguments.view("token_ids", token_ids),
        .expert_table = arguments.view("expert_table", expert_table),
        .shared_gate_logits = arguments.view("shared_gate_logits", shared_gate_logits)};
    const nb::gil_scoped_release unlocked;
    route(arguments.device(), routing, tensors, {.stream = as_pointer(stream), .threads = threads});
  });
}

// Each method's scoring, renormalize, renormalize_epsilon and jitter.
nb::dict routing_methods() {
  constexpr const char* kScorings[] = {"softmax", "sigmoid", "sqrt_softplus", "sparsemixer"};
  nb::dict methods;
  for (const std::string_view name : Routing::method_names()) {
    const Routing routing = Routing::method(name, 1);
    methods[nb::cast(name)] =
        nb::make_tuple(kScorings[static_cast<int>(routing.scoring)], routing.renormalize,
                       routing.renormalize_epsilon, routing.jitter);
  }
  return methods;
}

std::size_t sort_workspace(const Array& topk_ids, std::int64_t experts) {
  return on_behalf_of("sort_by_expert", [&] {
    const Arguments arguments("topk_ids", topk_ids);
    return sort_workspace_bytes(arguments.device(), as_int("experts", experts),
                                arguments.view("topk_ids", topk_ids).elements());
  });
}

void run_sort(const Array& topk_ids, const Array& offsets, const Array& slots, const Array& positions,
              std::int64_t first_expert, std::int64_t experts, std::uintptr_t workspace,
              std::uintptr_t stream, int threads) {
  on_behalf_of("sort_by_expert", [&] {
    const Arguments arguments("topk_ids", topk_ids);
    const SortTensors tensors{.topk_ids = arguments.view("topk_ids", topk_ids),
                              .offsets = arguments.view("offsets", offsets),
                              .slots = arguments.view("slots", slots),
                              .positions = arguments.view("positions", positions)};
    const nb::gil_scoped_release unlocked;
    sort_by_expert(arguments.device(), {as_int("first_expert", first_expert), as_int("experts", experts)},
                   tensors,
                   {.workspace = as_pointer(workspace), .stream = as_pointer(stream), .threads = threads});
  });
}

}  // namespace

void bind_routing(nb::module_& module) {
  nb::class_<Routing>(module, "Routing")
      .def(nb::new_(&make_routing), "experts"_a, "top_k"_a, "method"_a, "renormalize"_a.none(), "scale"_a,
           "groups"_a, "kept_groups"_a.none(), "jitter"_a.none(), "fused_shared"_a)
      .def("run", &run_routing, "logits"_a, "topk_ids"_a, "topk_weights"_a, "selection_bias"_a.none(),
           "expert_scale"_a.none(), "token_ids"_a.none(), "expert_table"_a.none(),
           "shared_gate_logits"_a.none(), "stream"_a, "threads"_a);
  module.def("routing_methods", &routing_methods);
  module.def("sort_workspace_bytes", &sort_workspace);
  module.def("sort_by_expert", &run_sort);
}

}  // namespace moekit::python
