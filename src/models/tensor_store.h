#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "models/safetensors.h"

namespace moekit::models {

// Half a million tensors, as the largest quantised models have, take about 60 MB.
inline constexpr std::size_t kMaxIndexBytes = 256 << 20;

// The tensors of a checkpoint folder, in one file or in shards. A shard is opened on first use.
class TensorStore {
 public:
  explicit TensorStore(const std::string& folder);

  // The file that lists the tensors: the index, or the only file.
  [[nodiscard]] const std::string& listing() const { return listing_; }
  [[nodiscard]] bool contains(std::string_view name) const { return file_of_.contains(name); }
  [[nodiscard]] bool contains_prefix(std::string_view prefix) const;
  // Throws if it is not listed, or not in its shard. The result lives as long as the store.
  [[nodiscard]] const StoredTensor& at(std::string_view name) const;

 private:
  const SafetensorsFile& open(const std::string& file) const;

  std::string folder_;
  std::string listing_;
  std::map<std::string, std::string, std::less<>> file_of_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, SafetensorsFile> open_files_;
};

}  // namespace moekit::models
