#pragma once

#include <cstddef>
#include <string>

#include "models/json.h"
#include "models/quantized/scheme.h"
#include "moekit/model.h"

namespace moekit::models {

// For configs and presets. The largest configs list their quantised modules, and stay under 10 MB.
inline constexpr std::size_t kMaxConfigBytes = 32 << 20;
inline constexpr JsonLimits kConfigLimits{.values = 1'000'000, .list_items = 300'000};

struct Config {
  Model model;
  std::optional<Quantization> quantization;
};

// From a Hugging Face config.json, and the hf_quant_config.json beside it if there is one.
Config read_config(const JsonField& root);
// From the config.json of a checkpoint folder.
Config read_folder_config(const std::string& folder);

// Throws, naming `source`, unless the block is valid.
void validate_from(const std::string& source, const BlockSpec& block);

}  // namespace moekit::models
