#include "models/flops/blocks.h"

#include <algorithm>
#include <limits>

namespace moekit::models {
namespace {

using Adapter = Weight::Adapter;

std::int64_t heads(const JsonField& field) { return field.integer(1, kMaxHeads); }
std::int64_t head_size(const JsonField& field) { return field.integer(1, kMaxHeadSize); }
std::int64_t width(const JsonField& field) { return field.integer(1, kMaxWidth); }

// One short filter for each channel.
Weight convolution(std::int64_t channels, const JsonField& taps, bool bias) {
  return {"conv1d", width(taps), channels, bias, Adapter::never};
}

}  // namespace

std::int64_t hidden_size(const JsonField& config) { return width(config["hidden_size"]); }

JsonField nullable(const JsonField& config, std::string_view key) {
  if (std::ranges::count(config.keys(), key) == 0) config[key].must_be("given");
  return config[key];
}

ModelBlock grouped_attention(const GroupedAttention& attention) {
  using Gate = GroupedAttention::Gate;
  using QkNorm = GroupedAttention::QkNorm;
  const std::int64_t hidden = attention.hidden;
  const std::int64_t queries = attention.heads * attention.head_size;
  const std::int64_t keys = attention.kv_heads * attention.head_size;
  // A gate for each channel is the second half of the query projection.
  const std::int64_t query_outputs = attention.gate == Gate::per_channel ? 2 * queries : queries;
  ModelBlock block{.kind = "attention",
                   .weights = {{"q_proj", hidden, query_outputs, attention.qkv_bias},
                               {"k_proj", hidden, keys, attention.qkv_bias},
                               {"v_proj", hidden, keys, attention.qkv_bias},
                               {"o_proj", queries, hidden, attention.output_bias}},
                   .pair_macs = 2 * queries,
                   .reach = attention.reach};
  if (attention.reach.kind == Reach::Kind::window) block.kind = "sliding_attention";
  if (attention.reach.kind == Reach::Kind::chunk) block.kind = "chunked_attention";
  if (attention.gate == Gate::per_head) block.weights.push_back({"g_proj", hidden, attention.heads});
  if (attention.qk_norm == QkNorm::per_head) block.other_params += 2 * attention.head_size;
  if (attention.qk_norm == QkNorm::whole) block.other_params += queries + keys;
  if (attention.sinks) block.other_params += attention.heads;
  return block;
}

ModelBlock latent_attention(const JsonField& config) {
  const std::int64_t hidden = hidden_size(config);
  const std::int64_t count = heads(config["num_attention_heads"]);
  const std::int64_t plain = config["qk_nope_head_dim"].integer(0, kMaxHeadSize);
  const std::int64_t rotary = config["qk_rope_head_dim"].integer(0, kMaxHeadSize);
  const std::int64_t value = head_size(config["v_head_dim"]);
  const std::int64_t kv_rank = width(config["kv_lora_rank"]);
  const bool bias = config["attention_bias"].flag_or(false);
  ModelBlock block{.kind = "mla",
                   .weights = {{"kv_a_proj_with_mqa", hidden, kv_rank + rotary, bias},
                               {"kv_b_proj", kv_rank, count * (plain + value)},
                               {"o_proj", count * value, hidden, bias}},
                   .other_params = kv_rank,
                   .pair_macs = count * (plain + rotary + value)};
  if (const JsonField field = nullable(config, "q_lora_rank"); field.given()) {
    const std::int64_t query_rank = width(field);
    block.weights.push_back({"q_a_proj", hidden, query_rank, bias});
    block.weights.push_back({"q_b_proj", query_rank, count * (plain + rotary)});
    block.other_params += query_rank;
  } else {
    block.weights.push_back({"q_proj", hidden, count * (plain + rotary)});
  }
  return block;
}

ModelBlock sparse_latent_attention(const JsonField& config) {
  ModelBlock block = latent_attention(config);
  block.kind = "sparse_mla";
  // A query keeps as many keys as it would in a window of that size.
  block.reach = {Reach::Kind::window, config["index_topk"].integer(1, std::numeric_limits<int>::max())};
  return block;
}

// The language-model loss does not reach it, so an adapter here would not learn.
ModelBlock indexer(const JsonField& config) {
  const std::int64_t hidden = hidden_size(config);
  const std::int64_t count = heads(config["index_n_heads"]);
  const std::int64_t size = head_size(config["index_head_dim"]);
  return {.kind = "indexer",
          .weights = {{"wq_b", width(config["q_lora_rank"]), count * size, false, Adapter::if_named},
                      {"wk", hidden, size, false, Adapter::if_named},
                      {"weights_proj", hidden, count, false, Adapter::if_named}},
          .other_params = 2 * size,
          .pair_macs = count * size};
}

ModelBlock gated_deltanet(const JsonField& config, bool fused_inputs) {
  const std::int64_t hidden = hidden_size(config);
  const std::int64_t value_heads = heads(config["linear_num_value_heads"]);
  const std::int64_t key_size = head_size(config["linear_key_head_dim"]);
  const std::int64_t value_size = head_size(config["linear_value_head_dim"]);
  const std::int64_t values = value_heads * value_size;
  const std::int64_t channels = 2 * heads(config["linear_num_key_heads"]) * key_size + values;
  ModelBlock block{.kind = "gated_deltanet",
                   .other_params = 2 * value_heads + value_size,
                   // A token reads the state, writes it and reads it again.
                   .token_macs = 3 * values * key_size};
  if (fused_inputs) {
    block.weights = {{"in_proj_qkvz", hidden, channels + values}, {"in_proj_ba", hidden, 2 * value_heads}};
  } else {
    block.weights = {{"in_proj_qkv", hidden, channels},
                     {"in_proj_z", hidden, values},
                     {"in_proj_b", hidden, value_heads},
                     {"in_proj_a", hidden, value_heads}};
  }
  block.weights.push_back(convolution(channels, config["linear_conv_kernel_dim"], false));
  block.weights.push_back({"out_proj", values, hidden});
  return block;
}

ModelBlock mamba2(const JsonField& config) {
  const std::int64_t hidden = hidden_size(config);
  const std::int64_t count = heads(config["mamba_num_heads"]);
  const std::int64_t inner = count * head_size(config["mamba_head_dim"]);
  const std::int64_t state = head_size(config["ssm_state_size"]);
  const std::int64_t channels = inner + 2 * heads(config.any_of({"n_groups", "mamba_n_groups"})) * state;
  const bool bias = config["use_bias"].flag_or(false);
  return {.kind = "mamba2",
          .weights = {{"in_proj", hidden, inner + channels + count, bias},
                      convolution(channels, config.any_of({"conv_kernel", "mamba_d_conv"}),
                                  config.any_of({"use_conv_bias", "mamba_conv_bias"}).flag_or(true)),
                      // The fused kernel reads this weight directly, past any adapter.
                      {"out_proj", inner, hidden, bias, Adapter::if_named}},
          .other_params = 3 * count + inner,
          // A token writes the state and reads it.
          .token_macs = 2 * inner * state};
}

ModelBlock dense_mlp(std::int64_t hidden, std::int64_t inter, bool gated, bool bias) {
  ModelBlock block{.kind = "dense_mlp",
                   .weights = {{"up_proj", hidden, inter, bias}, {"down_proj", inter, hidden, bias}}};
  if (gated) block.weights.push_back({"gate_proj", hidden, inter, bias});
  return block;
}

Blocks mixture_of_experts(const MoeLayer& layer) {
  const BlockSpec& spec = layer.block;
  const LayerFields& routed = spec.experts;
  const auto of_each_expert = [&](std::int64_t in, std::int64_t out) -> Weight {
    return {kRoutedExperts, in, out, layer.expert_biases, Adapter::by_default, routed.experts, routed.top_k};
  };
  const std::int64_t first_outputs = routed.activation.gated() ? 2 * routed.inter : routed.inter;
  Blocks blocks = {
      {"router", {{"gate", spec.hidden, spec.router_outputs(), layer.router_bias, Adapter::never}}},
      {"experts",
       {of_each_expert(routed.hidden, first_outputs), of_each_expert(routed.inter, routed.hidden)}}};
  if (spec.latent) {
    blocks.push_back({"latent_projections",
                      {{"fc1_latent_proj", spec.hidden, routed.hidden, layer.dense_biases},
                       {"fc2_latent_proj", routed.hidden, spec.hidden, layer.dense_biases}}});
  }
  if (const std::optional<SharedExpert>& shared = spec.shared) {
    ModelBlock& block = blocks.emplace_back(
        dense_mlp(spec.hidden, shared->inter, shared->activation.gated(), layer.dense_biases));
    block.kind = "shared_experts";
    if (shared->gated) block.weights.push_back({"shared_expert_gate", spec.hidden, 1});
  }
  return blocks;
}

}  // namespace moekit::models
