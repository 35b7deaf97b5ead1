#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>

namespace moekit::python {

namespace nb = nanobind;

// A PyTorch tensor, which this keeps alive, or None where the argument allows it. Copying it needs the GIL.
struct Array {
  nb::object owner{};
  // Its shape and strides point into the tensor. Nothing if DLPack cannot describe it, as when it is sparse.
  std::optional<nb::dlpack::dltensor> tensor{};

  [[nodiscard]] bool is_valid() const { return owner.is_valid(); }

  // Returns false if `object` is neither a tensor nor None.
  bool load(nb::handle object) noexcept;
};

// Must come before the first Array is loaded.
void connect_to_torch();

}  // namespace moekit::python

template <>
struct nanobind::detail::type_caster<moekit::python::Array> {
  NB_TYPE_CASTER(moekit::python::Array, const_name("torch.Tensor"))

  template <typename... Unused>
  bool from_python(handle object, Unused... /*flags*/) noexcept {
    return value.load(object);
  }
};
