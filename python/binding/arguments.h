#pragma once

#include <cstdint>
#include <string_view>

#include "array.h"
#include "layer/fail.h"
#include "moekit/device.h"
#include "moekit/tensor.h"

namespace moekit::python {

// Turns the arrays of one call into views, and requires that they all lie on the first one's device.
class Arguments {
 public:
  Arguments(std::string_view first_name, const Array& first);
  Arguments(std::string_view first_name, Device device) : first_name_(first_name), device_(device) {}

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] MutableTensorView view(std::string_view name, const Array& array) const;

 private:
  std::string_view first_name_;
  Device device_;
};

// Left to nanobind, a larger integer would get a TypeError that names no argument.
int as_int(std::string_view name, std::int64_t value);

// PyTorch hands out streams and addresses as integers.
inline void* as_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Runs `body`, and starts the message of what it throws with the Python function's name.
template <typename Body>
auto on_behalf_of(std::string_view function, const Body& body) {
  try {
    return body();
  } catch (const InvalidInput& error) {
    fail("{}: {}", function, error.what());
  } catch (const Unsupported& error) {
    fail<Unsupported>("{}: {}", function, error.what());
  }
}

}  // namespace moekit::python
