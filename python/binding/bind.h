#pragma once

#include <nanobind/nanobind.h>

namespace moekit::python {

void bind_dense(nanobind::module_& module);
void bind_eager_experts(nanobind::module_& module);
void bind_experts(nanobind::module_& module);
void bind_flops(nanobind::module_& module);
void bind_quantize(nanobind::module_& module);
void bind_routing(nanobind::module_& module);
void bind_torch_calls(nanobind::module_& module);
void bind_training(nanobind::module_& module);

}  // namespace moekit::python
