#include "models/tensor_store.h"

#include "layer/fail.h"
#include "models/json.h"

namespace moekit::models {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

// Only the name is judged. The Hugging Face cache makes every file a link that leads out of the folder.
bool stays_inside(std::string_view name) {
  return !name.empty() && !name.starts_with('/') && name.find('\0') == std::string_view::npos &&
         fmt::format("/{}/", name).find("/../") == std::string::npos;
}

}  // namespace

TensorStore::TensorStore(const std::string& folder)
    : folder_(folder), listing_(path_in(folder, kSingleFile)) {
  // If a folder has both, transformers too reads the single file.
  if (path_exists(listing_)) {
    for (const auto& [name, tensor] : open(kSingleFile).tensors()) file_of_.emplace(name, kSingleFile);
    return;
  }
  listing_ = path_in(folder, kIndexFile);
  if (!path_exists(listing_)) {
    fail("{}: has neither {} nor {}; weights in other formats are not read", folder, kSingleFile, kIndexFile);
  }
  const JsonField shards = JsonField::read(listing_, kMaxIndexBytes)["weight_map"];
  if (!shards.given()) shards.must_be("an object");
  for (std::string& name : shards.keys()) {
    const JsonField shard = shards[name];
    if (!stays_inside(shard.text())) shard.must_be("a file inside the checkpoint's folder");
    file_of_.emplace(std::move(name), shard.text());
  }
}

bool TensorStore::contains_prefix(std::string_view prefix) const {
  const auto next = file_of_.lower_bound(prefix);
  return next != file_of_.end() && next->first.starts_with(prefix);
}

const StoredTensor& TensorStore::at(std::string_view name) const {
  const auto listed = file_of_.find(name);
  if (listed == file_of_.end()) fail("{}: has no tensor '{}'", listing_, name);
  const SafetensorsFile* file = nullptr;
  try {
    file = &open(listed->second);
  } catch (const InvalidInput& error) {
    fail("{}; it is needed for tensor '{}'", error.what(), name);
  }
  return file->at(name);
}

const SafetensorsFile& TensorStore::open(const std::string& file) const {
  const std::scoped_lock lock(mutex_);
  return open_files_.try_emplace(file, path_in(folder_, file)).first->second;
}

}  // namespace moekit::models
