// Runs a plain call of `fused_experts` straight from the user's arguments, since flattening them in Python
// takes longer than all the rest. Anything irregular is left to the operator, which has the error messages.

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "bind.h"
#include "experts_call.h"
#include "torch_calls.h"

namespace moekit::python {
namespace {

// Interned once, and never released.
struct Names {
  nb::handle buffers = PyUnicode_InternFromString("_buffers");
  nb::handle format = PyUnicode_InternFromString("format");
  nb::handle layout = PyUnicode_InternFromString("_layout");
};

const Names& names() {
  static const Names instance;
  return instance;
}

bool is_instance(nb::handle value, nb::handle type) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

bool is_pair(nb::handle value) { return PyTuple_CheckExact(value.ptr()) && PyTuple_Size(value.ptr()) == 2; }

nb::handle item(nb::handle tuple, int index) { return PyTuple_GetItem(tuple.ptr(), index); }

template <typename Value>
bool read_value(nb::handle given, Value& value) {
  return nb::try_cast(given, value, /*convert=*/false);
}

// Each function returns false if it leaves the call to the operator.
class Reader {
 public:
  ExpertsTensors tensors;
  ExpertsOptions options;

  Reader(nb::handle weight_type, nb::handle transform_type)
      : weight_type_(weight_type), transform_type_(transform_type) {}

  // The order is that of `_operator_arguments`.
  bool read(const nb::tuple& given) {
    int place = 0;
    const auto next = [&] { return item(given, place++); };
    return required(next(), tensors.x) && first_weights(next()) && weight(next(), kDown, tensors.w_down) &&
           required(next(), tensors.topk_ids) && required(next(), tensors.topk_weights) &&
           read_value(next(), options.activation) && first_biases(next()) &&
           optional(next(), tensors.b_down) && read_value(next(), options.transposed) &&
           read_value(next(), options.interleaved) && read_value(next(), options.first_expert) &&
           identity_ids(next()) && read_value(next(), options.weight_on_input) &&
           optional(next(), tensors.addend) && read_value(next(), options.tactic) &&
           read_value(next(), options.chunk_tokens) && input_format(next()) &&
           transform(next(), kGateUpInput) && transform(next(), kDownInput) &&
           read_value(next(), options.batch_invariant);
  }

 private:
  bool required(nb::handle given, Array& array) const { return load_plain(given, grad_enabled_, array); }
  bool optional(nb::handle given, Array& array) const { return given.is_none() || required(given, array); }

  // The module's buffers: `first`, if that is not null, and then the extras.
  bool buffers(nb::handle module, Array* first, Part part) {
    const nb::object held = nb::getattr(module, names().buffers);
    if (PyDict_Size(held.ptr()) != (first == nullptr ? 3 : 4)) return false;
    Py_ssize_t position = 0;
    const auto next = [&] {
      PyObject* value = nullptr;
      PyDict_Next(held.ptr(), &position, nullptr, &value);
      return nb::handle(value);
    };
    auto& [one, two, three] = tensors.extras[part];
    return (first == nullptr || required(next(), *first)) && optional(next(), one) && optional(next(), two) &&
           optional(next(), three);
  }

  bool weight(nb::handle given, Part part, Array& values) {
    Text format;
    if (is_instance(given, weight_type_)) {
      // The weight keeps the text alive.
      if (!read_value(nb::getattr(given, names().format), format) ||
          !read_value(nb::getattr(given, names().layout), options.layouts[part]) ||
          !buffers(given, &values, part))
        return false;
    } else if (!required(given, values)) {
      return false;
    }
    if (part == kGateUp) options.format = format;
    return format == options.format;
  }

  bool first_weights(nb::handle given) {
    if (!is_pair(given)) return weight(given, kGateUp, tensors.w_gate_up);
    return weight(item(given, 0), kGateUp, tensors.w_gate_up) && weight(item(given, 1), kUp, tensors.w_up);
  }

  bool first_biases(nb::handle given) {
    if (given.is_none()) return true;
    const bool separate = tensors.w_up.is_valid();
    if (!is_pair(given)) return (!separate || options.format) && required(given, tensors.b_gate_up);
    return separate && required(item(given, 0), tensors.b_gate_up) && required(item(given, 1), tensors.b_up);
  }

  bool identity_ids(nb::handle given) {
    if (given.is_none()) return true;
    if (!PyRange_Check(given.ptr()) || !given.attr("step").equal(nb::int_(1))) return false;
    options.identity_count = static_cast<std::int64_t>(nb::len(given));
    return read_value(given.attr("start"), options.first_identity);
  }

  bool input_format(nb::handle given) {
    return read_value(given, options.input_format) && (options.format || options.input_format == "plain");
  }

  bool transform(nb::handle given, Part part) {
    return given.is_none() ||
           (options.format && is_instance(given, transform_type_) && buffers(given, nullptr, part));
  }

  nb::handle weight_type_;
  nb::handle transform_type_;
  bool grad_enabled_ = is_grad_enabled();
};

// Returns y, or None if the call needs the operator.
nb::object try_experts(const nb::tuple& given, nb::handle weight_type, nb::handle transform_type) {
  if (is_intercepted() || casts_or_takes_tangents()) return nb::none();
  Reader reader(weight_type, transform_type);
  if (!reader.read(given)) return nb::none();
  const ExpertsCall call(std::move(reader.tensors), reader.options);
  call.run();
  return call.y.owner;
}

}  // namespace

void bind_eager_experts(nb::module_& module) { module.def("try_experts", &try_experts); }

}  // namespace moekit::python
