#include "models/flops/backbones.h"

#include <algorithm>
#include <limits>

#include "models/moe_layers.h"

namespace moekit::models {
namespace {

using Gate = GroupedAttention::Gate;
using QkNorm = GroupedAttention::QkNorm;

// Whether the family's model code takes an absent `head_dim` to be the hidden size over the heads.
enum class HeadSize : std::uint8_t { stated, derivable };

GroupedAttention read_heads(const JsonField& config, HeadSize rule, bool kv_heads_optional = false) {
  GroupedAttention attention{.hidden = hidden_size(config),
                             .heads = config["num_attention_heads"].integer(1, kMaxHeads)};
  const JsonField kv_heads = config.any_of({"num_key_value_heads", "num_attention_groups"});
  attention.kv_heads =
      kv_heads_optional && !kv_heads.given() ? attention.heads : kv_heads.integer(1, kMaxHeads);
  const JsonField size = config.any_of({"head_dim", "attention_head_dim"});
  const std::int64_t derived = attention.hidden / attention.heads;
  const bool derives =
      rule == HeadSize::derivable && !size.given() && derived >= 1 && derived <= kMaxHeadSize;
  attention.head_size = derives ? derived : size.integer(1, kMaxHeadSize);
  return attention;
}

GroupedAttention with_biases(GroupedAttention attention, const JsonField& flag, bool absent = false) {
  attention.qkv_bias = attention.output_bias = flag.flag_or(absent);
  return attention;
}

Reach reach(Reach::Kind kind, const JsonField& size) {
  return {kind, size.integer(1, std::numeric_limits<int>::max())};
}

// Whether a layer is of the type `special`, or else has full attention. `layer_types` wins over `by_rule`.
template <typename Rule>
bool is_of_type(const JsonField& config, LayerPlace place, std::string_view special, const Rule& by_rule) {
  if (place.mtp) return false;
  const JsonField types = config["layer_types"];
  if (!types.given()) return by_rule();
  return moe_layers::entry_for(types, place.index).choice({"full_attention", special}) == 1;
}

template <typename Rule>
Blocks sliding_if(GroupedAttention attention, const JsonField& config, LayerPlace place,
                  const Rule& by_rule) {
  if (is_of_type(config, place, "sliding_attention", by_rule)) {
    attention.reach = reach(Reach::Kind::window, config["sliding_window"]);
  }
  return {grouped_attention(attention)};
}

bool qwen_slides(const JsonField& config) {
  return config["use_sliding_window"].flag_or(false) && nullable(config, "sliding_window").given();
}

bool is_past_window_layers(const JsonField& config, LayerPlace place) {
  return place.index >= config["max_window_layers"].integer(0, kMaxLayers);
}

// One function a backbone.

Blocks llama(const JsonField& config, LayerPlace /*place*/) {
  return {grouped_attention(
      with_biases(read_heads(config, HeadSize::derivable, true), config["attention_bias"]))};
}

Blocks mistral(const JsonField& config, LayerPlace place) {
  return sliding_if(read_heads(config, HeadSize::derivable), config, place,
                    [&] { return nullable(config, "sliding_window").given(); });
}

Blocks mixtral(const JsonField& config, LayerPlace place) {
  return sliding_if(read_heads(config, HeadSize::derivable), config, place,
                    [&] { return config["sliding_window"].given(); });
}

Blocks phimoe(const JsonField& config, LayerPlace place) {
  return sliding_if(with_biases(read_heads(config, HeadSize::derivable), config["attention_bias"]), config,
                    place, [&] { return config["sliding_window"].given(); });
}

Blocks olmoe(const JsonField& config, LayerPlace /*place*/) {
  GroupedAttention attention = with_biases(read_heads(config, HeadSize::derivable), config["attention_bias"]);
  attention.qk_norm = QkNorm::whole;
  return {grouped_attention(attention)};
}

Blocks ernie(const JsonField& config, LayerPlace /*place*/) {
  return {grouped_attention(with_biases(read_heads(config, HeadSize::derivable), config["use_bias"]))};
}

Blocks qwen2(const JsonField& config, LayerPlace place) {
  GroupedAttention attention = read_heads(config, HeadSize::derivable);
  attention.qkv_bias = true;
  return sliding_if(attention, config, place,
                    [&] { return qwen_slides(config) && is_past_window_layers(config, place); });
}

Blocks qwen2_moe(const JsonField& config, LayerPlace place) {
  GroupedAttention attention = read_heads(config, HeadSize::derivable);
  attention.qkv_bias = config["qkv_bias"].flag_or(true);
  return sliding_if(attention, config, place, [&] {
    return qwen_slides(config) && place.index % 2 == 0 && !is_past_window_layers(config, place);
  });
}

GroupedAttention qwen3_attention(const JsonField& config, HeadSize rule) {
  GroupedAttention attention = with_biases(read_heads(config, rule), config["attention_bias"]);
  attention.qk_norm = QkNorm::per_head;
  return attention;
}

Blocks qwen3(const JsonField& config, LayerPlace place) {
  return sliding_if(qwen3_attention(config, HeadSize::stated), config, place,
                    [&] { return qwen_slides(config) && is_past_window_layers(config, place); });
}

Blocks qwen3_moe(const JsonField& config, LayerPlace place) {
  return sliding_if(qwen3_attention(config, HeadSize::derivable), config, place,
                    [&] { return qwen_slides(config); });
}

template <bool kFusedInputs>
Blocks qwen_hybrid(const JsonField& config, LayerPlace place) {
  const auto by_interval = [&] {
    return (place.index + 1) % config["full_attention_interval"].integer(1, kMaxLayers) != 0;
  };
  if (is_of_type(config, place, "linear_attention", by_interval))
    return {gated_deltanet(config, kFusedInputs)};
  GroupedAttention attention = qwen3_attention(config, HeadSize::stated);
  if (config["attn_output_gate"].flag_or(true)) attention.gate = Gate::per_channel;
  return {grouped_attention(attention)};
}

Blocks deepseek(const JsonField& config, LayerPlace /*place*/) { return {latent_attention(config)}; }

Blocks deepseek_v32(const JsonField& config, LayerPlace /*place*/) {
  return {sparse_latent_attention(config), indexer(config)};
}

// From GLM-5.2 on, a layer may reuse the keys that an earlier one chose.
bool has_own_indexer(const JsonField& config, int index) {
  const JsonField types = config[config["indexer_types"].given() ? "indexer_types" : "index_topk_pattern"];
  if (types.is_text()) {
    const std::string letters = types.text();
    if (index >= std::ssize(letters) || letters.find_first_not_of("FS") != std::string::npos) {
      types.must_be("an F or an S for every layer");
    }
    return letters[index] == 'F';
  }
  if (types.given()) return moe_layers::entry_for(types, index).choice({"full", "shared"}) == 0;
  const int period = std::max(config["index_topk_freq"].integer_or(1, 0, kMaxLayers), 1);
  return std::max(index + 1 - config["index_skip_topk_offset"].integer_or(2, 0, kMaxLayers), 0) % period == 0;
}

Blocks glm5(const JsonField& config, LayerPlace place) {
  if (place.mtp || has_own_indexer(config, place.index)) return deepseek_v32(config, place);
  return {sparse_latent_attention(config)};
}

Blocks glm4(const JsonField& config, LayerPlace /*place*/) {
  GroupedAttention attention = read_heads(config, HeadSize::derivable);
  attention.qkv_bias = config["attention_bias"].flag_or(false);
  if (config["use_qk_norm"].flag_or(false)) attention.qk_norm = QkNorm::per_head;
  return {grouped_attention(attention)};
}

Blocks minimax_m2(const JsonField& config, LayerPlace /*place*/) {
  GroupedAttention attention = read_heads(config, HeadSize::stated);
  if (config["use_qk_norm"].flag_or(true)) attention.qk_norm = QkNorm::whole;
  return {grouped_attention(attention)};
}

// The published lists go on to the multi-token prediction layers, which transformers saves apart.
bool step_slides(const JsonField& config, LayerPlace place) {
  const bool apart = place.mtp && config["mtp_layer_types"].given();
  const JsonField types = config[apart ? "mtp_layer_types" : "layer_types"];
  const int first = apart ? config["num_hidden_layers"].integer(1, kMaxLayers) : 0;
  if (!types.given() || (place.mtp && place.index - first >= types.list_size())) return false;
  return moe_layers::entry_for(types, place.index - first).choice({"full_attention", "sliding_attention"}) ==
         1;
}

Blocks step(const JsonField& config, LayerPlace place) {
  GroupedAttention attention = with_biases(read_heads(config, HeadSize::stated), config["attention_bias"]);
  if (config["use_qk_norm"].flag_or(true)) attention.qk_norm = QkNorm::per_head;
  if (config["use_head_wise_attn_gate"].flag_or(true)) attention.gate = Gate::per_head;
  if (step_slides(config, place)) {
    attention.reach = reach(Reach::Kind::window, config["sliding_window"]);
    const JsonField saved = config["num_sliding_attention_heads"];
    const JsonField heads = saved.given() ? saved : config["attention_other_setting"]["num_attention_heads"];
    if (heads.given()) attention.heads = heads.integer(1, kMaxHeads);
  }
  return {grouped_attention(attention)};
}

Blocks gpt_oss(const JsonField& config, LayerPlace place) {
  GroupedAttention attention =
      with_biases(read_heads(config, HeadSize::stated), config["attention_bias"], true);
  attention.sinks = true;
  return sliding_if(attention, config, place, [&] { return place.index % 2 == 0; });
}

// The layers with RoPE attend within chunks. In `no_rope_layers`, 1 marks those that have it.
Blocks llama4(const JsonField& config, LayerPlace place) {
  GroupedAttention attention = with_biases(read_heads(config, HeadSize::stated), config["attention_bias"]);
  const auto has_rope = [&] {
    const JsonField flags = config["no_rope_layers"];
    if (flags.given() && flags.list_size() > 0)
      return moe_layers::entry_for(flags, place.index).integer(0, 1) == 1;
    return (place.index + 1) % config["no_rope_layer_interval"].integer_or(4, 1, kMaxLayers) != 0;
  };
  const JsonField chunk = nullable(config, "attention_chunk_size");
  if (chunk.given() && is_of_type(config, place, "chunked_attention", has_rope)) {
    attention.reach = reach(Reach::Kind::chunk, chunk);
  }
  return {grouped_attention(attention)};
}

std::vector<Backbone> make_backbones() {
  return {
      {.model_types = {"llama"}, .family = "", .mixer = llama, .dense_bias = "mlp_bias"},
      {.model_types = {"llama4_text"},
       .family = "llama4",
       .mixer = llama4,
       .dense_width = "intermediate_size_mlp"},
      {{"mistral"}, "", mistral},
      {{"mixtral"}, "mixtral", mixtral},
      {{"mistral4"}, "mistral4", deepseek},
      {{"qwen2"}, "", qwen2},
      {{"qwen2_moe"}, "qwen2_moe", qwen2_moe},
      {{"qwen3", "qwen3_vl_text"}, "", qwen3},
      {{"qwen3_moe"}, "qwen3_moe", qwen3_moe},
      {{"qwen3_vl_moe_text"}, "qwen3_vl_moe", qwen3_moe},
      {{"qwen3_next"}, "qwen3_next", qwen_hybrid<true>},
      {{"qwen3_5_text"}, "", qwen_hybrid<false>},
      {{"qwen3_5_moe_text"}, "qwen3_5_moe", qwen_hybrid<false>},
      {.model_types = {"deepseek_v2"}, .family = "deepseek_v2", .mixer = deepseek, .dense_bias = "mlp_bias"},
      {{"deepseek_v3", "kimi_k2", "glm4_moe_lite"}, "deepseek_v3", deepseek},
      {{"deepseek_v32"}, "deepseek_v3", deepseek_v32},
      {{"glm4_moe"}, "deepseek_v3", glm4},
      {{"glm_moe_dsa"}, "deepseek_v3", glm5},
      {{"minimax_m2"}, "minimax_m2", minimax_m2},
      {.model_types = {"nemotron_h"}, .family = "nemotron_h", .mixer = nullptr, .dense_bias = "mlp_bias"},
      {.model_types = {"step3p5"}, .family = "step3p5", .mixer = step, .dense_bias = "mlp_bias"},
      {{"gpt_oss"}, "gpt_oss", gpt_oss},
      {{"olmoe"}, "olmoe", olmoe},
      {{"granitemoe"}, "granitemoe", llama},
      {.model_types = {"phimoe"},
       .family = "phimoe",
       .mixer = phimoe,
       .head_bias = "lm_head_bias",
       .norms_have_biases = true},
      {.model_types = {"ernie4_5_moe"},
       .family = "ernie4_5_moe",
       .mixer = ernie,
       .dense_bias = "use_bias",
       .head_bias = "use_bias",
       .tied_by_default = true},
  };
}

}  // namespace

std::span<const Backbone> all_backbones() {
  static const std::vector<Backbone> backbones = make_backbones();
  return backbones;
}

ModelBlock nemotron_attention(const JsonField& config) {
  return grouped_attention(read_heads(config, HeadSize::stated));
}

}  // namespace moekit::models
