#include "support/tensor.h"

#include "bench/random.h"
#include "layer/codecs.h"
#include "layer/fail.h"
#include "layer/scalar.h"
#include "plan/devices.h"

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

void store(const MutableTensorView& view, std::int64_t offset, double value) {
  if (is_float(view.dtype)) return store_float(view.data, view.dtype, offset, static_cast<float>(value));
  if (size_of(view.dtype) > 1)
    return store_integer(view.data, view.dtype, offset, static_cast<std::int64_t>(value));
  std::uint8_t& code = static_cast<std::uint8_t*>(view.data)[offset];
  if (view.dtype == DType::fp8_e4m3) {
    code = E4M3::encode(static_cast<float>(value));
  } else if (view.dtype == DType::e8m0) {
    code = E8M0::encode_up(static_cast<float>(value));
  } else {
    code = static_cast<std::uint8_t>(static_cast<int>(value));
  }
}

double load(const TensorView& view, std::int64_t offset) {
  if (is_float(view.dtype)) return load_float(view.data, view.dtype, offset);
  if (size_of(view.dtype) > 1) return static_cast<double>(load_integer(view.data, view.dtype, offset));
  const std::uint8_t code = static_cast<const std::uint8_t*>(view.data)[offset];
  if (view.dtype == DType::fp8_e4m3) return E4M3::decode(code);
  if (view.dtype == DType::e8m0) return E8M0::decode(code);
  return view.dtype == DType::int8 ? Int8::decode(code) : code;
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
  for_each_element(
      view, [&](std::int64_t position, std::int64_t offset) { store(host.view, offset, values[position]); });
  memory.copy_from(host.memory);
}

void Tensor::assign_repeating(const std::vector<double>& values) {
  if (std::ssize(values) == view.elements()) return assign(values);
  const Device device = memory.device();
  const Tensor pattern = of(Device::cpu(), view.dtype, {std::ssize(values)}, values);
  auto* const start = static_cast<std::byte*>(view.data);
  const std::size_t bytes = view.elements() * size_of(view.dtype);
  memory_of(device).copy(device.index, start, pattern.view.data, pattern.memory.size());
  for (std::size_t done = pattern.memory.size(); done < bytes; done *= 2) {
    memory_of(device).copy(device.index, start + done, start, std::min(done, bytes - done));
  }
}

std::vector<double> Tensor::values() const {
  const Tensor host = copy_on(Device::cpu());
  std::vector<double> result(view.elements());
  for_each_element(
      view, [&](std::int64_t position, std::int64_t offset) { result[position] = load(host.view, offset); });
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
