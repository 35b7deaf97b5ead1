#pragma once

#include <memory>
#include <span>
#include <vector>

#include "models/safetensors.h"
#include "moekit/device.h"

namespace moekit::models {

// Turns stored tensors into views on a device, and owns the memory behind those.
class TensorLoader {
 public:
  explicit TensorLoader(Device device = Device::cpu()) : device_(device) {}

  // The parts, end to end, fill `layout`. A single part that is aligned is not copied for the CPU.
  TensorView load(std::span<const StoredTensor* const> parts, const TensorLayout& layout);
  TensorView load(const StoredTensor& tensor, const TensorLayout& layout);

  // These live as long as `storage()`.
  Buffer& allocate(std::size_t bytes);
  void keep(std::shared_ptr<const void> owner) { storage_->push_back(std::move(owner)); }

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::shared_ptr<const void> storage() const { return storage_; }

 private:
  using Owners = std::vector<std::shared_ptr<const void>>;

  Device device_;
  std::shared_ptr<Owners> storage_ = std::make_shared<Owners>();
};

// Throws, naming the tensor, unless all its integers are below `limit` and none is negative.
void require_ids_below(const StoredTensor& tensor, std::int64_t limit, std::string_view limit_counts);

}  // namespace moekit::models
