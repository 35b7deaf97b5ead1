#include "models/moe_layers.h"

#include <fmt/core.h>

#include <optional>
#include <sstream>

#include "moekit/model.h"

namespace moekit::models::moe_layers {
namespace {

int count_layers(const JsonField& config) { return config["num_hidden_layers"].integer(1, kMaxLayers); }

template <typename Predicate>
std::vector<bool> where(const JsonField& config, Predicate has_experts) {
  std::vector<bool> flags(count_layers(config));
  for (int layer = 0; layer < std::ssize(flags); ++layer) flags[layer] = has_experts(layer);
  return flags;
}

std::vector<int> layer_numbers(const JsonField& field) {
  std::vector<int> numbers;
  if (!field.is_text()) {
    for (const JsonField& item : field.list()) numbers.push_back(item.integer(0, kMaxLayers));
    return numbers;
  }
  std::istringstream text(field.text());
  char separator = ',';
  for (int number = 0; separator == ',' && text >> number; text >> separator) numbers.push_back(number);
  if (!text.eof() || separator != ',') field.must_be("layer numbers with commas between them");
  return numbers;
}

std::vector<bool> listed_in(const JsonField& config, const JsonField& field) {
  std::vector<bool> flags(count_layers(config));
  for (const int layer : layer_numbers(field)) {
    if (layer >= 0 && layer < std::ssize(flags)) flags[layer] = true;
  }
  return flags;
}

// A list with an entry for each layer wins over any rule.
std::optional<std::vector<bool>> spelled_out(const JsonField& config) {
  if (const JsonField types = config["mlp_layer_types"]; types.given()) {
    return where(config, [&](int layer) { return entry_for(types, layer).choice({"dense", "sparse"}) == 1; });
  }
  if (const JsonField flags = config["moe_layer_freq"]; flags.is_list()) {
    return where(config, [&](int layer) { return entry_for(flags, layer).integer(0, 1) == 1; });
  }
  return std::nullopt;
}

}  // namespace

JsonField entry_for(const JsonField& list, int layer) {
  // It may be longer than that: multi-token prediction layers come last.
  if (layer >= list.list_size()) list.must_be("a list with an entry for every layer");
  return list.item(layer);
}

std::vector<bool> all(const JsonField& config) { return std::vector<bool>(count_layers(config), true); }

std::vector<bool> qwen(const JsonField& config) {
  const int period = config["decoder_sparse_step"].integer_or(1, 1, kMaxLayers);
  const JsonField only_mlp = config["mlp_only_layers"];
  const auto dense = only_mlp.given() ? listed_in(config, only_mlp) : std::vector<bool>(count_layers(config));
  return where(config, [&](int layer) { return (layer + 1) % period == 0 && !dense[layer]; });
}

std::vector<bool> deepseek(const JsonField& config) {
  if (auto flags = spelled_out(config)) return *flags;
  const int first = config["first_k_dense_replace"].integer(0, kMaxLayers);
  const int period = config["moe_layer_freq"].integer_or(1, 1, kMaxLayers);
  return where(config, [&](int layer) { return layer >= first && layer % period == 0; });
}

std::vector<bool> minimax_m3(const JsonField& config) { return spelled_out(config).value_or(all(config)); }

std::vector<bool> nemotron(const JsonField& config) {
  std::vector<bool> flags;
  const JsonField layers =
      config[config["layers_block_type"].given() ? "layers_block_type" : "hybrid_override_pattern"];
  const std::int64_t count = layers.is_list() ? layers.list_size() : std::ssize(layers.text());
  if (count > kMaxLayers) layers.must_be(fmt::format("at most {} layers long", kMaxLayers));
  if (layers.is_list()) {
    for (const JsonField& type : layers.list()) flags.push_back(type.text() == "moe");
  } else {
    for (const char letter : layers.text()) flags.push_back(letter == 'E');
  }
  return flags;
}

std::vector<bool> step(const JsonField& config) {
  if (auto flags = spelled_out(config)) return *flags;
  return listed_in(config, config["moe_layers_enum"]);
}

std::vector<bool> llama4(const JsonField& config) {
  if (const JsonField listed = config["moe_layers"]; listed.given()) return listed_in(config, listed);
  const int period = config["interleave_moe_layer_step"].integer(1, kMaxLayers);
  return where(config, [&](int layer) { return (layer + 1) % period == 0; });
}

std::vector<bool> gemma4(const JsonField& config) {
  return std::vector<bool>(count_layers(config), config["enable_moe_block"].flag_or(false));
}

std::vector<bool> ernie(const JsonField& config) {
  const int period = config["moe_layer_interval"].integer_or(1, 1, kMaxLayers);
  const int first = config["moe_layer_start_index"].integer(0, kMaxLayers);
  const int last = config["moe_layer_end_index"].integer_or(-1, -1, kMaxLayers);
  return where(config, [&](int layer) {
    return (layer + 1) % period == 0 && layer >= first && (last < 0 || layer <= last);
  });
}

// Its `num_hidden_layers` counts the two attention blocks of each layer.
std::vector<bool> longcat(const JsonField& config) {
  return std::vector<bool>(config["num_layers"].integer(1, kMaxLayers), true);
}

}  // namespace moekit::models::moe_layers
