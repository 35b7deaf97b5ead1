#include "support/tensor.h"

#include "bench/random.h"
#include "layer/fail.h"
#include "layer/scalar.h"

namespace moekit::test {
namespace {

// Calls action(position in row-major order, offset in memory) for each element.
template <typename Action>
void for_each_element(const TensorLayout& layout, Action action) {
  const std::int64_t count = layout.elements();
  if (count == 0) return;
  const std::int64_t columns = layout.shape[layout.rank - 1];
  for (std::int64_t row = 0; row < count / columns; ++row) {
    std::int64_t start = 0;
    std::int64_t rest = row;
    for (int dim = layout.rank - 2; dim >= 0; --dim) {
      start += rest % layout.shape[dim] * layout.strides[dim];
      rest /= layout.shape[dim];
    }
    for (std::int64_t column = 0; column < columns; ++column) action(row * columns + column, start + column);
  }
}

}  // namespace

Tensor::Tensor(Device device, DType type, const std::vector<std::int64_t>& shape, Spacing spacing,
               Fence fence) {
  const bool padded = spacing == Spacing::padded;
  const std::int64_t shift = spacing == Spacing::misaligned ? 1 : 0;
  std::vector<std::int64_t> strides(shape.size());
  std::int64_t extent = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = extent;
    std::int64_t spare = padded ? 1 : 0;
    if (dim + 1 == shape.size()) spare = padded ? 8 : shift;
    extent *= shape[dim] + (dim > 0 ? spare : 0);
  }
  memory = Region(device, extent == 0 ? 0 : (extent + shift) * size_of(type), fence);
  view = {extent == 0 ? nullptr : memory.data() + shift * size_of(type), TensorLayout(type, shape, strides)};
}

Tensor Tensor::of(Device device, DType type, const std::vector<std::int64_t>& shape,
                  const std::vector<double>& values) {
  Tensor tensor(device, type, shape);
  tensor.assign(values);
  return tensor;
}

Tensor Tensor::normal(Device device, DType type, const std::vector<std::int64_t>& shape, std::uint64_t seed,
                      float stddev) {
  Tensor tensor(Device::cpu(), type, shape);
  bench::fill_normal(Device::cpu(), tensor.view, seed, stddev);
  return tensor.copy_on(device);
}

void Tensor::assign(const std::vector<double>& values) {
  if (std::ssize(values) != view.elements())
    fail("{} values do not fill {}", values.size(), view.shape_text());
  const Tensor host = copy_on(Device::cpu());
  for_each_element(view, [&](std::int64_t position, std::int64_t offset) {
    if (is_float(view.dtype)) {
      store_float(host.view.data, view.dtype, offset, static_cast<float>(values[position]));
    } else {
      store_integer(host.view.data, view.dtype, offset, static_cast<std::int64_t>(values[position]));
    }
  });
  memory.copy_from(host.memory);
}

std::vector<double> Tensor::values() const {
  const Tensor host = copy_on(Device::cpu());
  std::vector<double> result(view.elements());
  for_each_element(view, [&](std::int64_t position, std::int64_t offset) {
    result[position] = is_float(view.dtype)
                           ? double{load_float(host.view.data, view.dtype, offset)}
                           : static_cast<double>(load_integer(host.view.data, view.dtype, offset));
  });
  return result;
}

Tensor Tensor::copy_on(Device device) const {
  Tensor copy;
  copy.memory = Region(device, memory.size());
  copy.memory.copy_from(memory);
  copy.view = {copy.memory.data() + (static_cast<std::byte*>(view.data) - memory.data()), view};
  return copy;
}

}  // namespace moekit::test
