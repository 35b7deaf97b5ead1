// Tensors are read through DLPack's table of C functions. A capsule for each would take a third of a call.

#include "array.h"

#include <array>
#include <cstdint>

namespace moekit::python {
namespace {

// The start of DLPackExchangeAPI, in major version 1.
struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeTable* older;
  std::array<void*, 3> owning_functions;
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
};

PyTypeObject* tensor_type = nullptr;
const ExchangeTable* table = nullptr;

}  // namespace

void connect_to_torch() {
  // Never released, since the table lives as long as the type.
  const nb::handle type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!capsule.is_none()) table = static_cast<const ExchangeTable*>(nb::cast<nb::capsule>(capsule).data());
  while (table != nullptr && table->major_version != 1) table = table->older;
  if (table == nullptr || table->describe == nullptr) {
    throw nb::import_error("moekit needs the DLPack 1 exchange table of PyTorch 2.11 or later");
  }
}

bool Array::load(nb::handle object) noexcept {
  if (object.is_none()) return true;
  if (PyObject_TypeCheck(object.ptr(), tensor_type) == 0) return false;
  owner = nb::borrow(object);
  if (table->describe(object.ptr(), &tensor.emplace()) != 0) {
    PyErr_Clear();
    tensor.reset();
  }
  return true;
}

}  // namespace moekit::python
