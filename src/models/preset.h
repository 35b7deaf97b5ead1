#pragma once

#include <span>
#include <string_view>

#include "models/json.h"
#include "moekit/model.h"

namespace moekit::models {

struct ShippedPreset {
  std::string_view name;
  std::string_view json;
};

// The files of presets/, as they were when the library was built.
std::span<const ShippedPreset> shipped_presets();

Model read_preset(const JsonField& root);

}  // namespace moekit::models
