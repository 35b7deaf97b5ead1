#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "models/json.h"
#include "moekit/model.h"

namespace moekit::models {

// What precedes a layer's number depends on whether the text model was saved alone, and by whom.
inline constexpr std::array<std::string_view, 7> kLayerPrefixes = {
    "model.layers.", "model.language_model.layers.", "language_model.model.layers.", "backbone.layers.",
    "language_model.layers.", "layers.",
    // As transformers saves Kimi K2.5.
    "language_model.model.blocks."};

inline bool is_per_expert(std::string_view name) { return name.find('*') != std::string_view::npos; }

inline std::string for_expert(std::string_view name, int expert) {
  std::string text(name);
  return is_per_expert(name) ? text.replace(name.find('*'), 1, std::to_string(expert)) : text;
}

// One way to store the matrices of an MLP. A '*' in a name stands for an expert's number; without one, the
// tensor holds all the experts.
struct MlpNames {
  enum class Orientation : std::uint8_t {
    out_in,
    in_out,
    // Qwen3-VL is published [in, out], and transformers saves it [out, in] under the same names.
    either,
  };

  // Either `gate_up`, or `up` with or without `gate`.
  std::string_view gate_up{};
  std::string_view gate{};
  std::string_view up{};
  std::string_view down{};
  Orientation orientation = Orientation::out_in;
  GateUpOrder order = GateUpOrder::gate_first;
};

// Where a family keeps a layer's tensors. Each list starts with the published form, and goes on with
// those of transformers' own modules, which trainers save.
struct TensorNames {
  // Follows the layer's number, and precedes all the other names.
  std::vector<std::string_view> block = {"mlp."};
  std::vector<std::string_view> router = {"gate.weight"};
  std::vector<std::string_view> selection_bias = {"gate.e_score_correction_bias"};
  std::vector<MlpNames> experts{};
  std::vector<MlpNames> shared{};
  std::string_view shared_gate{};
  std::string_view expert_table{};
  std::string_view expert_scale{};
  std::string_view router_input_scale{};
  std::string_view latent_in{};
  std::string_view latent_norm{};
  std::string_view latent_out{};
};

struct Family {
  std::string_view name;
  std::vector<std::string_view> model_types;
  // Both read the text model's config. The first says, for every layer, whether it has experts.
  std::vector<bool> (*find_moe_layers)(const JsonField& config);
  MoeLayer (*read_layer)(const JsonField& config, int index);
  TensorNames tensors;
};

std::span<const Family> all_families();
const Family& family_named(std::string_view name);
// From the `model_type` of a config and of its text model. Null if neither is known.
const Family* family_of(std::string_view outer_type, std::string_view inner_type);

}  // namespace moekit::models
