#include <exception>

#include "array.h"
#include "bind.h"
#include "moekit/error.h"

namespace {

// Anything else becomes a RuntimeError.
void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const moekit::InvalidInput& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const moekit::Unsupported& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  nanobind::register_exception_translator(raise_in_python);
  module.attr("version") = MOEKIT_VERSION;
  moekit::python::connect_to_torch();
  moekit::python::bind_dense(module);
  moekit::python::bind_eager_experts(module);
  moekit::python::bind_experts(module);
  moekit::python::bind_flops(module);
  moekit::python::bind_quantize(module);
  moekit::python::bind_routing(module);
  moekit::python::bind_torch_calls(module);
  moekit::python::bind_training(module);
}
