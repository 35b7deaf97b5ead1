#include "models/tensor_loader.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <new>

#include "layer/scalar.h"

namespace moekit::models {
namespace {

constexpr std::align_val_t kCacheLine{64};

std::shared_ptr<const void> join(std::span<const StoredTensor* const> parts, std::size_t bytes) {
  std::shared_ptr<void> copy(operator new(bytes, kCacheLine),
                             [](void* data) { operator delete(data, kCacheLine); });
  auto* next = static_cast<std::byte*>(copy.get());
  for (const StoredTensor* part : parts) next = std::copy(part->bytes.begin(), part->bytes.end(), next);
  return copy;
}

}  // namespace

TensorView TensorLoader::load(std::span<const StoredTensor* const> parts, const TensorLayout& layout) {
  const auto bytes = static_cast<std::size_t>(layout.elements() * size_of(layout.dtype));
  const StoredTensor& first = *parts.front();
  const bool aligned = reinterpret_cast<std::uintptr_t>(first.bytes.data()) % size_of(layout.dtype) == 0;
  const std::shared_ptr<const void> host =
      parts.size() == 1 && aligned ? std::shared_ptr<const void>(first.mapping, first.bytes.data())
                                   : join(parts, bytes);
  if (place_) return {place_({static_cast<const std::byte*>(host.get()), bytes}), layout};
  storage_->push_back(host);
  return {host.get(), layout};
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
