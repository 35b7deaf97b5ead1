#include "models/tensor_loader.h"

#include <fmt/core.h>

#include <array>

#include "layer/scalar.h"

namespace moekit::models {

Buffer& TensorLoader::allocate(std::size_t bytes) {
  const auto buffer = std::make_shared<Buffer>(device_, bytes);
  keep(buffer);
  return *buffer;
}

TensorView TensorLoader::load(std::span<const StoredTensor* const> parts, const TensorLayout& layout) {
  const StoredTensor& first = *parts.front();
  const bool aligned = reinterpret_cast<std::uintptr_t>(first.bytes.data()) % size_of(layout.dtype) == 0;
  if (device_.kind == Device::Kind::cpu && parts.size() == 1 && aligned) {
    keep(first.mapping);
    return {first.bytes.data(), layout};
  }
  Buffer& copy = allocate(layout.elements() * size_of(layout.dtype));
  std::size_t offset = 0;
  for (const StoredTensor* part : parts) {
    copy.upload(part->bytes.data(), part->bytes.size(), offset);
    offset += part->bytes.size();
  }
  return {copy.data(), layout};
}

TensorView TensorLoader::load(const StoredTensor& tensor, const TensorLayout& layout) {
  return load(std::array{&tensor}, layout);
}

void require_ids_below(const StoredTensor& tensor, std::int64_t limit, std::string_view limit_counts) {
  const DType type = tensor.integer_type();
  TensorLoader host;
  const TensorView ids = host.load(tensor, {type, std::array{std::ssize(tensor.bytes) / size_of(type)}});
  for (std::int64_t index = 0; index < ids.shape[0]; ++index) {
    const std::int64_t id = load_integer(ids.data, type, index);
    if (id < 0 || id >= limit) {
      tensor.refuse(fmt::format("holds the id {}, but there are {} {}", id, limit, limit_counts));
    }
  }
}

}  // namespace moekit::models
