#pragma once

#include <memory>
#include <span>
#include <vector>

#include "models/safetensors.h"
#include "moekit/checkpoint.h"

namespace moekit::models {

// Turns stored tensors into views, and owns the host memory behind those.
class TensorLoader {
 public:
  explicit TensorLoader(PlaceTensor place = {}) : place_(std::move(place)) {}

  // The parts, end to end, fill `layout`. A single part that is aligned is not copied on the host.
  TensorView load(std::span<const StoredTensor* const> parts, const TensorLayout& layout);
  TensorView load(const StoredTensor& tensor, const TensorLayout& layout);

  [[nodiscard]] std::shared_ptr<const void> storage() const { return storage_; }

 private:
  using Owners = std::vector<std::shared_ptr<const void>>;

  PlaceTensor place_;
  std::shared_ptr<Owners> storage_ = std::make_shared<Owners>();
};

// Throws, naming the tensor, unless all its integers are below `limit` and none is negative.
void require_ids_below(const StoredTensor& tensor, std::int64_t limit, std::string_view limit_counts);

}  // namespace moekit::models
