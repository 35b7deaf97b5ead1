#pragma once

#include <cstdint>
#include <vector>

#include "moekit/tensor.h"
#include "support/region.h"

namespace moekit::test {

// How a tensor's rows lie in its memory. Gaps hold poison.
enum class Spacing : std::uint8_t {
  packed,
  padded,      // 8 spare elements after each row, and a spare row after each matrix
  misaligned,  // starts one element in, with one spare element after each row
};

// A row-major tensor that owns its memory. A default one stands for "not given".
struct Tensor {
  Region memory;
  MutableTensorView view;

  Tensor() = default;
  Tensor(Device device, DType type, const std::vector<std::int64_t>& shape, Spacing spacing = Spacing::packed,
         Fence fence = Fence::guard_bytes);

  // Values are in row-major order, and are rounded to the tensor's type: up, if that is E8M0.
  static Tensor of(Device device, DType type, const std::vector<std::int64_t>& shape,
                   const std::vector<double>& values);
  static Tensor normal(Device device, DType type, const std::vector<std::int64_t>& shape, std::uint64_t seed,
                       float stddev = 1);

  void assign(const std::vector<double>& values);
  // Repeats `values` to the end. If they are fewer than the elements, the tensor must be contiguous.
  void assign_repeating(const std::vector<double>& values);
  void fill(double value) { assign(std::vector<double>(view.elements(), value)); }
  [[nodiscard]] std::vector<double> values() const;
  [[nodiscard]] Tensor copy_on(Device device) const;
};

}  // namespace moekit::test
