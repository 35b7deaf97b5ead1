#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "bind.h"
#include "experts_call.h"
#include "layer/fail.h"
#include "moekit/reference.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

// Takes the operator's arguments as they are. Returns the call and its output.
std::pair<ExpertsCall, nb::object> prepare(
    const Array& x, const Array& w_gate_up, const Array& w_down, const Array& topk_ids,
    const Array& topk_weights, std::string_view activation, const Array& addend, const Array& b_gate_up,
    const Array& b_down, const Array& w_up, const Array& b_up, bool transposed, bool interleaved,
    bool weight_on_input, std::int64_t first_expert, std::int64_t first_identity, std::int64_t identity_count,
    Text tactic, std::optional<std::int64_t> chunk_tokens, bool batch_invariant, Text format,
    Text input_format, const std::optional<std::array<int, 3 * kLayoutSize>>& layouts,
    const nb::args& extras) {
  ExpertsTensors tensors{x, topk_ids, topk_weights, addend, w_gate_up, w_up, w_down, b_gate_up, b_up, b_down};
  for (std::size_t index = 0; index < extras.size(); ++index) {
    if (!tensors.extras.at(index / 3)[index % 3].load(extras[index]))
      fail("{}: scales and zero points must be tensors", kFusedExperts);
  }
  ExpertsOptions options{activation,   transposed,      interleaved,    weight_on_input,
                         first_expert, first_identity,  identity_count, tactic,
                         chunk_tokens, batch_invariant, format,         input_format};
  for (int index = 0; layouts && index < std::ssize(*layouts); ++index)
    options.layouts[index / kLayoutSize][index % kLayoutSize] = (*layouts)[index];
  ExpertsCall call(std::move(tensors), options);
  nb::object y = call.y.owner;
  return {std::move(call), std::move(y)};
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
             "layouts"_a.none() = none, "extras"_a);
  module.def("last_kernel", [] { return last_kernel; });
  module.def("activate", &activate_each);
  module.def("is_gated", [](std::string_view activation) { return Activation::parse(activation).gated(); });
}

}  // namespace moekit::python
