#include "moekit/model.h"

#include <fmt/format.h>

#include "layer/fail.h"
#include "models/config.h"
#include "models/family.h"
#include "models/mapped_file.h"
#include "models/preset.h"

namespace moekit {
namespace {

// As "1, 3-7".
std::string as_ranges(const std::vector<int>& numbers) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? fmt::format("{}", numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return fmt::format("{}", fmt::join(ranges, ", "));
}

}  // namespace

std::vector<int> Model::moe_layers() const {
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(layers); ++index) {
    if (layers[index]) indices.push_back(index);
  }
  return indices;
}

const MoeLayer& Model::layer(int index) const {
  const bool exists = index >= 0 && index < std::ssize(layers);
  if (exists && layers[index]) return *layers[index];
  fail("{}: layer {} {}; the MoE layers are {}", name, index, exists ? "has no experts" : "does not exist",
       as_ranges(moe_layers()));
}

const MoeLayer& Model::first_moe_layer() const {
  const std::vector<int> indices = moe_layers();
  return layer(indices.empty() ? 0 : indices.front());
}

Model load_model(std::string_view name_or_path) {
  using models::JsonField;
  const std::string name(name_or_path);
  for (const models::ShippedPreset& preset : models::shipped_presets()) {
    if (preset.name == name) return models::read_preset(JsonField::parse(preset.json, name));
  }
  if (!models::path_exists(name)) {
    fail("'{}' is neither a preset nor a file or folder; `moekit models` lists the presets", name);
  }
  if (models::is_folder(name)) return models::read_folder_config(name).model;
  const JsonField root = JsonField::read(name, models::kMaxConfigBytes, models::kConfigLimits);
  if (root["model_type"].given()) return models::read_config(root).model;
  if (root["experts"].given()) return models::read_preset(root);
  fail("{}: has neither 'model_type', as a config.json does, nor 'experts', as a preset does", name);
}

std::vector<std::string_view> preset_names() {
  std::vector<std::string_view> names;
  for (const models::ShippedPreset& preset : models::shipped_presets()) names.push_back(preset.name);
  return names;
}

std::vector<ModelFamily> model_families() {
  std::vector<ModelFamily> list;
  for (const models::Family& family : models::all_families())
    list.push_back({family.name, family.model_types});
  return list;
}

}  // namespace moekit
