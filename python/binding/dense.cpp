// The dense steps of a batch-invariant MoE. PyTorch's own choose their kernels by the number of tokens.

#include "plan/dense.h"

#include "arguments.h"
#include "bind.h"
#include "layer/check.h"
#include "plan/devices.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

void check_floats(std::string_view name, const TensorView& tensor,
                  std::initializer_list<std::int64_t> shape) {
  check_shape(name, tensor, shape);
  check_float(name, tensor);
}

void check_token_rows(const TensorView& x, const TensorView& y) {
  check_rows("x", x, x.shape[0], x.shape[1]);
  check_float("x", x);
  check_rows("y", y, x.shape[0], y.shape[1]);
  check_float("y", y);
}

void run_linear(const Array& x, const Array& weight, const Array& bias, const Array& y, std::uintptr_t stream,
                int threads) {
  on_behalf_of("MoE", [&] {
    const Arguments arguments("x", x);
    const LinearTensors tensors{.x = arguments.view("x", x),
                                .weight = arguments.view("weight", weight),
                                .bias = arguments.view("bias", bias),
                                .y = arguments.view("y", y),
                                .batch_invariant = true};
    require_available(arguments.device());
    check_token_rows(tensors.x, tensors.y);
    check_floats("weight", tensors.weight, {tensors.y.shape[1], tensors.x.shape[1]});
    if (tensors.bias.given()) check_floats("bias", tensors.bias, {tensors.y.shape[1]});
    const nb::gil_scoped_release unlocked;
    linear(arguments.device(), tensors, {.stream = as_pointer(stream), .threads = threads});
  });
}

void run_rms_norm(const Array& x, const Array& weight, const Array& y, float epsilon, std::uintptr_t stream,
                  int threads) {
  on_behalf_of("MoE", [&] {
    const Arguments arguments("x", x);
    const RmsNorm norm{arguments.view("x", x), arguments.view("weight", weight), arguments.view("y", y),
                       epsilon};
    require_available(arguments.device());
    check_token_rows(norm.x, norm.y);
    check_floats("y", norm.y, {norm.x.shape[0], norm.x.shape[1]});
    check_floats("weight", norm.weight, {norm.x.shape[1]});
    const nb::gil_scoped_release unlocked;
    rms_norm(arguments.device(), norm, {.stream = as_pointer(stream), .threads = threads});
  });
}

}  // namespace

void bind_dense(nb::module_& module) {
  module.def("linear", &run_linear, "x"_a, "weight"_a, "bias"_a.none(), "y"_a, "stream"_a, "threads"_a);
  module.def("rms_norm", &run_rms_norm);
}

}  // namespace moekit::python
