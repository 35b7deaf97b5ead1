#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/block.h"

namespace moekit {

inline constexpr int kMaxLayers = 4096;

// What a quantised config declares for a layer's routed experts.
struct DeclaredFormats {
  Format format{};
  InputFormat input_format = InputFormat::plain;
  // For int8 and int4, as in QuantizeOptions.
  int group_size = 0;
  bool zero_points = false;

  bool operator==(const DeclaredFormats&) const = default;
};

// One MoE layer of a model: what it computes, and which of the optional tensors it has.
struct MoeLayer {
  // Its format is the config's `dtype`, or bf16 if there is none.
  BlockSpec block{};
  bool router_bias = false;
  bool selection_bias = false;
  // It has an `expert_table`, and so needs token ids.
  bool routes_by_token_id = false;
  // On both GEMMs of the routed experts.
  bool expert_biases = false;
  // On the shared expert and the latent projections.
  bool dense_biases = false;
  // Nothing if the routed experts are plain, or if their scheme cannot be read.
  std::optional<DeclaredFormats> quantized{};

  bool operator==(const MoeLayer&) const = default;
};

// The MoE layers of a model, without weights. A preset is a model of one layer.
struct Model {
  // The preset's name, or the path that it was read from.
  std::string name{};
  // One of `model_families()`. Empty for a preset.
  std::string family{};
  // A preset's own words about itself.
  std::string description{};
  // The scheme that the config names, such as "fp8" or "gptq". Empty if it names none.
  std::string quantization{};
  // Every layer in order, with nothing for those that have no experts.
  std::vector<std::optional<MoeLayer>> layers{};

  // The indices of the layers that have experts. `load_model` finds at least one, or throws.
  [[nodiscard]] std::vector<int> moe_layers() const;
  // Throws, naming the MoE layers, unless `index` is one of them.
  [[nodiscard]] const MoeLayer& layer(int index) const;
  [[nodiscard]] const MoeLayer& first_moe_layer() const;
};

// Reads a shipped preset by name, a preset file, a config.json, or the config.json of a checkpoint folder.
// A preset's name wins over a file of that name, which is then "./name".
Model load_model(std::string_view name_or_path);

std::vector<std::string_view> preset_names();

struct ModelFamily {
  std::string_view name;
  // The values of a config's `model_type` that belong to it.
  std::vector<std::string_view> model_types;
};

std::vector<ModelFamily> model_families();

}  // namespace moekit
