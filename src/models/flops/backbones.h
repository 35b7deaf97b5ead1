#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "models/flops/blocks.h"

namespace moekit::models {

// A decoder layer, or a multi-token prediction layer, whose indices follow those of the decoder.
struct LayerPlace {
  int index = 0;
  bool mtp = false;
};

// What a model has besides its MoE blocks, which its Family reads.
struct Backbone {
  std::vector<std::string_view> model_types;
  // Empty for a dense model.
  std::string_view family;
  // Attention, or what stands in its place. Null if each layer is a single block, as in Nemotron-H.
  Blocks (*mixer)(const JsonField& config, LayerPlace place);
  // The keys of a dense MLP's width, and of the flags that give it and the head a bias.
  std::string_view dense_width = "intermediate_size";
  std::string_view dense_bias{};
  std::string_view head_bias{};
  bool norms_have_biases = false;
  bool tied_by_default = false;
};

std::span<const Backbone> all_backbones();

ModelBlock nemotron_attention(const JsonField& config);

}  // namespace moekit::models
