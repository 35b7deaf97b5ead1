#include "models/config.h"

#include "layer/fail.h"
#include "models/family.h"
#include "models/mapped_file.h"

namespace moekit::models {
namespace {

const Family& find_family(const JsonField& root, const JsonField& text) {
  const std::string outer = root["model_type"].text();
  const std::string inner = text["model_type"].text_or(outer);
  if (const Family* family = family_of(outer, inner)) return *family;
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

std::optional<Quantization> read_quantization(const JsonField& root, const JsonField& text) {
  const JsonField settings = at_either_level(root, text, "quantization_config");
  const bool complete =
      settings["quant_algo"].given() || !settings["quant_method"].text_or("modelopt").starts_with("modelopt");
  // Older releases of ModelOpt describe their scheme only in a file of their own.
  constexpr std::string_view kName = "config.json";
  const std::string& path = root.source();
  if (!complete && (path == kName || path.ends_with("/config.json"))) {
    const std::string beside = path.substr(0, path.size() - kName.size()) + "hf_quant_config.json";
    if (path_exists(beside)) {
      const JsonField modelopt = JsonField::read(beside, kMaxConfigBytes, kConfigLimits)["quantization"];
      // A null algorithm means that only the attention's cache is quantised.
      if (!modelopt["quant_algo"].given()) return {};
      return Quantization(modelopt, text);
    }
  }
  if (!settings.given()) return {};
  return Quantization(settings, text);
}

// A config alone does not say which names its checkpoint uses, so this tries all that it might.
std::optional<DeclaredFormats> declared_formats(const Quantization& quantization, const TensorNames& names,
                                                int index) {
  const MlpNames& storage = names.experts.front();
  std::string matrix = for_expert(storage.down, 0);
  if (matrix.ends_with(".weight")) matrix.resize(matrix.rfind('.'));
  std::optional<Scheme> found;
  try {
    for (const std::string_view layers : kLayerPrefixes) {
      const auto scheme =
          quantization.scheme_of(fmt::format("{}{}.{}{}", layers, index, names.block.front(), matrix));
      if (scheme && scheme->listing == Scheme::Listing::excluded) return {};
      if (!found && scheme && scheme->listing == Scheme::Listing::included) found = scheme;
    }
  } catch (const Unsupported&) {
    // The config still gives the model's shape. Loading its weights names the scheme.
    return {};
  }
  if (!found) return {};
  const InputFormat input = found->input.format;
  const Format format = found->format;
  return DeclaredFormats{
      .format = format,
      .input_format = goes_with(input, format) ? input : InputFormat::plain,
      .group_size = format == Format::int8 || format == Format::int4 ? found->grid.columns : 0,
      .zero_points = format == Format::int4 && found->zero_points};
}

}  // namespace

Config read_config(const JsonField& root) {
  const JsonField text = root["text_config"].given() ? root["text_config"] : root;
  const Family& family = find_family(root, text);
  std::optional<Quantization> quantization = read_quantization(root, text);
  Model model{.name = root.source(),
              .family = std::string(family.name),
              .quantization = quantization ? quantization->name() : ""};
  const Format format = read_format(root, text);
  for (const bool has_experts : family.find_moe_layers(text)) {
    const int index = static_cast<int>(model.layers.size());
    std::optional<MoeLayer>& layer = model.layers.emplace_back();
    if (!has_experts) continue;
    layer = family.read_layer(text, index);
    layer->block.experts.format = format;
    if (quantization) layer->quantized = declared_formats(*quantization, family.tensors, index);
    validate_from(model.name, layer->block);
  }
  if (model.moe_layers().empty()) fail("{}: none of this model's layers has experts", model.name);
  return {std::move(model), std::move(quantization)};
}

Config read_folder_config(const std::string& folder) {
  Config config =
      read_config(JsonField::read(path_in(folder, "config.json"), kMaxConfigBytes, kConfigLimits));
  config.model.name = folder;
  return config;
}

void validate_from(const std::string& source, const BlockSpec& block) {
  try {
    block.validate();
  } catch (const InvalidInput& error) {
    fail("{}: {}", source, error.what());
  }
}

}  // namespace moekit::models
