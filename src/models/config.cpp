#include "models/config.h"

#include <algorithm>

#include "layer/fail.h"
#include "models/family.h"
#include "models/mapped_file.h"

namespace moekit::models {
namespace {

// The outer type goes first: a text model may borrow the type of an older family.
const Family& find_family(const JsonField& root, const JsonField& text) {
  const std::string outer = root["model_type"].text();
  const std::string inner = text["model_type"].text_or(outer);
  for (const std::string& type : {outer, inner}) {
    for (const Family& family : all_families()) {
      if (std::ranges::count(family.model_types, type) > 0) return family;
    }
  }
  fail("{}: model_type '{}' is not a known mixture-of-experts family; `moekit models` lists them",
       root.source(), inner);
}

// Multimodal configs keep some fields at either level.
JsonField at_either_level(const JsonField& root, const JsonField& text, std::string_view key) {
  return text[key].given() ? text[key] : root[key];
}

Format read_format(const JsonField& root, const JsonField& text) {
  std::string type = at_either_level(root, text, "dtype").text_or("");
  if (type.empty()) type = at_either_level(root, text, "torch_dtype").text_or("");
  if (type == "float32") return Format::fp32;
  return type == "float16" ? Format::fp16 : Format::bf16;
}

std::string read_quantization(const JsonField& settings) {
  if (!settings.given()) return "";
  std::string scheme = settings["quant_method"].text_or("an unnamed scheme");
  for (const std::string_view key : {"format", "quant_algo"}) {
    if (settings[key].is_text()) scheme += fmt::format(" ({})", settings[key].text());
  }
  return scheme;
}

}  // namespace

Model read_config(const JsonField& root) {
  const JsonField text = root["text_config"].given() ? root["text_config"] : root;
  const Family& family = find_family(root, text);
  Model model{.name = root.source(),
              .family = std::string(family.name),
              .quantization = read_quantization(at_either_level(root, text, "quantization_config"))};
  const Format format = read_format(root, text);
  for (const bool has_experts : family.find_moe_layers(text)) {
    const int index = static_cast<int>(model.layers.size());
    std::optional<MoeLayer>& layer = model.layers.emplace_back();
    if (!has_experts) continue;
    layer = family.read_layer(text, index);
    layer->block.experts.format = format;
    validate_from(model.name, layer->block);
  }
  if (model.moe_layers().empty()) fail("{}: none of this model's layers has experts", model.name);
  return model;
}

Model read_folder_config(const std::string& folder) {
  Model model = read_config(JsonField::read(path_in(folder, "config.json"), kMaxConfigBytes));
  model.name = folder;
  const std::string modelopt = path_in(folder, "hf_quant_config.json");
  if (model.quantization.empty() && path_exists(modelopt)) {
    const JsonField algorithm = JsonField::read(modelopt, kMaxConfigBytes)["quantization"]["quant_algo"];
    if (algorithm.given()) model.quantization = fmt::format("modelopt ({})", algorithm.text());
  }
  return model;
}

void validate_from(const std::string& source, const BlockSpec& block) {
  try {
    block.validate();
  } catch (const InvalidInput& error) {
    fail("{}: {}", source, error.what());
  }
}

}  // namespace moekit::models
