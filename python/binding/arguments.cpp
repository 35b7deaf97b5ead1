#include "arguments.h"

#include <algorithm>
#include <span>
#include <utility>

namespace moekit::python {
namespace {

using Code = nb::dlpack::dtype_code;

// DLPack's kDLFloat8_e4m3fn, which older releases of nanobind do not name.
constexpr std::uint8_t kE4m3Code = 10;

Device device_of(std::string_view name, const Array& array) {
  if (!array.tensor) fail("{} must be a dense tensor with values in memory", name);
  switch (array.tensor->device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Device::cpu();
    case nb::device::cuda::value:
      return Device::cuda(array.tensor->device.device_id);
    default:
      fail<Unsupported>("{} must be on the CPU or on an NVIDIA GPU", name);
  }
}

DType type_of(std::string_view name, nb::dlpack::dtype type) {
  const auto code = static_cast<Code>(type.code);
  const int bits = type.bits;
  if (code == Code::Bfloat) return DType::bf16;
  if (code == Code::Float && bits == 16) return DType::fp16;
  if (code == Code::Float && bits == 32) return DType::fp32;
  if (code == Code::Int && bits == 32) return DType::int32;
  if (code == Code::Int && bits == 64) return DType::int64;
  if (code == Code::Int && bits == 8) return DType::int8;
  if (code == Code::UInt && bits == 8) return DType::uint8;
  if (type.code == kE4m3Code) return DType::fp8_e4m3;
  if (code == Code::Bool) fail("{} has the unsupported type bool", name);
  const char* kind = code == Code::Int       ? "int"
                     : code == Code::UInt    ? "uint"
                     : code == Code::Complex ? "complex"
                                             : "fp";
  fail("{} has the unsupported type {}{}", name, kind, bits);
}

// The stride of a dimension of size 1 is arbitrary, and some PyTorch releases export it as 1. Kernels judge
// alignment by strides, so a single token or expert gets the stride that a second one would lie at.
void normalize_unit_strides(TensorLayout& layout) {
  std::int64_t extent = 1;
  for (int dim = layout.rank - 1; dim >= 0; --dim) {
    if (layout.shape[dim] <= 1) layout.strides[dim] = extent;
    extent = std::max(extent, layout.shape[dim] * layout.strides[dim]);
  }
}

}  // namespace

int as_int(std::string_view name, std::int64_t value) {
  if (!std::in_range<int>(value)) fail("{} must fit in 32 bits, got {}", name, value);
  return static_cast<int>(value);
}

Arguments::Arguments(std::string_view first_name, const Array& first)
    : first_name_(first_name), device_(device_of(first_name, first)) {}

MutableTensorView Arguments::view(std::string_view name, const Array& array) const {
  if (!array.is_valid()) return {};
  if (const Device device = device_of(name, array); device != device_) {
    fail("{} must be on {} as {} is, got {}", name, device_.name(), first_name_, device.name());
  }
  const nb::dlpack::dltensor& tensor = array.tensor.value();
  const int rank = tensor.ndim;
  if (rank < 1 || rank > kMaxRank) fail("{} cannot have {} dimensions", name, rank);
  TensorLayout layout(type_of(name, tensor.dtype), std::span(tensor.shape, rank),
                      std::span(tensor.strides, rank));
  normalize_unit_strides(layout);
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset, layout};
}

}  // namespace moekit::python
