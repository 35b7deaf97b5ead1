#include <algorithm>
#include <array>

#include "layer/fail.h"
#include "models/family.h"
#include "models/moe_layers.h"

namespace moekit::models {
namespace {

using Kind = Activation::Kind;
using Orientation = MlpNames::Orientation;

// What most families read alike.

int width(const JsonField& field) { return field.integer(1, kMaxWidth); }

Activation gated_activation(const JsonField& field) {
  constexpr std::array kKinds = {Kind::swiglu, Kind::swiglu, Kind::geglu, Kind::geglu_tanh, Kind::geglu_tanh};
  return {.kind = kKinds.at(field.choice({"silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new"}))};
}

// Routed experts alone. Without `activation`, `hidden_act` names it.
MoeLayer routed(const JsonField& config, std::string_view inter_key, std::string_view method,
                std::optional<Activation> activation = {}) {
  const JsonField experts =
      config.any_of({"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"});
  const JsonField top_k = config.any_of(
      {"num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k"});
  BlockSpec block{.hidden = width(config["hidden_size"])};
  block.experts = {.experts = experts.integer(1, kMaxExperts),
                   .top_k = top_k.integer(1, kMaxTopK),
                   .hidden = block.hidden,
                   .inter = width(config[inter_key]),
                   .activation = activation ? *activation : gated_activation(config["hidden_act"])};
  block.routing = Routing::method(method, block.experts.top_k);
  return {.block = block};
}

void add_shared(BlockSpec& block, int inter) {
  if (inter > 0) block.shared = {.inter = inter, .activation = block.experts.activation};
}

// Several shared experts are stored as one that is as many times as wide.
void add_shared_by_count(BlockSpec& block, const JsonField& count) {
  add_shared(block, count.integer(0, kMaxWidth / block.experts.inter) * block.experts.inter);
}

void read_groups(const JsonField& config, Routing& routing) {
  routing.groups = config.any_of({"n_group", "num_expert_group"}).integer(1, kMaxExperts);
  routing.kept_groups = config["topk_group"].integer(1, routing.groups);
}

// For a field that the family's model code has one way for: any other value describes another model.
void require_if_given(const JsonField& field, std::string_view value) {
  if (field.text_or(value) != value) field.must_be(fmt::format("\"{}\" in this family", value));
}

float limit_or_none(const JsonField& field) {
  const float limit = field.number_or(0);
  return limit == 0 ? Activation::kUnbounded : limit;
}

void make_latent(BlockSpec& block, const JsonField& latent_width) {
  block.latent = latent_width.given();
  if (block.latent) block.experts.hidden = width(latent_width);
}

// The activation of gpt-oss and MiniMax-M3, whatever their `hidden_act` says.
Activation offset_swiglu(const JsonField& config) {
  return {.kind = Kind::clamped_swiglu,
          .alpha = config["swiglu_alpha"].number_or(1.702F),
          .beta = 1,
          .limit = config["swiglu_limit"].number_or(7)};
}

// Groups, a scale and a choice of normalising, as DeepSeek-V3 introduced them.
MoeLayer grouped(const JsonField& config, std::optional<Activation> activation = {}) {
  MoeLayer layer = routed(config, "moe_intermediate_size", "deepseek_v3", activation);
  Routing& routing = layer.block.routing;
  read_groups(config, routing);
  routing.scale = config["routed_scaling_factor"].number();
  routing.renormalize = config.any_of({"norm_topk_prob", "moe_renormalize"}).flag();
  return layer;
}

void add_qwen_shared(const JsonField& config, BlockSpec& block) {
  add_shared(block, config["shared_expert_intermediate_size"].integer(0, kMaxWidth));
  if (block.shared) block.shared->gated = true;
}

std::string_view softmax_method(const JsonField& config, bool renormalize_by_default) {
  return config["norm_topk_prob"].flag_or(renormalize_by_default) ? "renormalize" : "softmax";
}

// One function a family.

MoeLayer mixtral(const JsonField& config, int /*index*/) {
  return routed(config, "intermediate_size", "renormalize");
}

MoeLayer phimoe(const JsonField& config, int /*index*/) {
  MoeLayer layer = routed(config, "intermediate_size", "sparsemixer");
  layer.block.routing.jitter = config["router_jitter_noise"].number();
  return layer;
}

MoeLayer olmoe(const JsonField& config, int /*index*/) {
  return routed(config, "intermediate_size", softmax_method(config, false));
}

MoeLayer qwen3_moe(const JsonField& config, int /*index*/) {
  return routed(config, "moe_intermediate_size", softmax_method(config, false));
}

MoeLayer qwen3_vl_moe(const JsonField& config, int /*index*/) {
  return routed(config, "moe_intermediate_size", "renormalize");
}

MoeLayer qwen2_moe(const JsonField& config, int index) {
  MoeLayer layer = qwen3_moe(config, index);
  add_qwen_shared(config, layer.block);
  return layer;
}

MoeLayer qwen3_next(const JsonField& config, int /*index*/) {
  MoeLayer layer = routed(config, "moe_intermediate_size", softmax_method(config, true));
  add_qwen_shared(config, layer.block);
  return layer;
}

MoeLayer qwen3_5_moe(const JsonField& config, int index) {
  MoeLayer layer = qwen3_vl_moe(config, index);
  add_qwen_shared(config, layer.block);
  return layer;
}

MoeLayer deepseek_v2(const JsonField& config, int /*index*/) {
  require_if_given(config["scoring_func"], "softmax");
  MoeLayer layer = routed(config, "moe_intermediate_size", "deepseek_v2");
  if (config["topk_method"].choice({"greedy", "group_limited_greedy"}) == 1) {
    read_groups(config, layer.block.routing);
  }
  layer.block.routing.scale = config["routed_scaling_factor"].number_or(1);
  add_shared_by_count(layer.block, config["n_shared_experts"]);
  layer.dense_biases = config["mlp_bias"].flag_or(false);
  return layer;
}

MoeLayer deepseek_v3(const JsonField& config, int /*index*/) {
  require_if_given(config["scoring_func"], "sigmoid");
  MoeLayer layer = grouped(config);
  add_shared_by_count(layer.block, config["n_shared_experts"]);
  layer.selection_bias = true;
  return layer;
}

MoeLayer mistral4(const JsonField& config, int /*index*/) {
  MoeLayer layer = grouped(config);
  layer.block.routing.scoring = Routing::Scoring::softmax;
  add_shared_by_count(layer.block, config["n_shared_experts"]);
  return layer;
}

MoeLayer deepseek_v4(const JsonField& config, int index) {
  require_if_given(config["scoring_func"], "sqrtsoftplus");
  require_if_given(config["hidden_act"], "silu");
  const Activation clamped{.kind = Kind::clamped_swiglu, .limit = config["swiglu_limit"].number()};
  MoeLayer layer = routed(config, "moe_intermediate_size", "deepseek_v4", clamped);
  layer.block.routing.scale = config["routed_scaling_factor"].number();
  add_shared(layer.block, layer.block.experts.inter);
  const JsonField types = config["mlp_layer_types"];
  layer.routes_by_token_id = types.given()
                                 ? moe_layers::entry_for(types, index).choice({"moe", "hash_moe"}) == 1
                                 : index < config["num_hash_layers"].integer(0, kMaxLayers);
  layer.selection_bias = !layer.routes_by_token_id;
  layer.dense_biases = config["mlp_bias"].flag_or(false);
  return layer;
}

// Kimi Linear is Kimi K3 without SiTU and the latent projections.
MoeLayer kimi_k3(const JsonField& config, int /*index*/) {
  require_if_given(config["moe_router_activation_func"], "sigmoid");
  std::optional<Activation> situ;
  if (config["hidden_act"].text() == "situ") {
    const JsonField up_cap = config.any_of({"activation_situ_linear_beta", "situ_linear_beta"});
    situ = {.kind = Kind::situ,
            .gate_cap = config.any_of({"activation_situ_beta", "situ_beta"}).number(),
            .up_cap = up_cap.number_or(Activation::kUnbounded)};
  }
  MoeLayer layer = grouped(config, situ);
  add_shared_by_count(layer.block, config.any_of({"num_shared_experts", "n_shared_experts"}));
  make_latent(layer.block, config["routed_expert_hidden_size"]);
  if (layer.block.latent && config["latent_moe_use_norm"].flag()) {
    layer.block.latent_norm_epsilon = config["rms_norm_eps"].number();
  }
  layer.selection_bias = true;
  return layer;
}

MoeLayer nemotron_h(const JsonField& config, int /*index*/) {
  constexpr std::array kKinds = {Kind::relu2, Kind::relu, Kind::silu, Kind::gelu, Kind::gelu_tanh};
  const int kind = config["mlp_hidden_act"].choice({"relu2", "relu", "silu", "gelu", "gelu_pytorch_tanh"});
  MoeLayer layer = grouped(config, Activation{.kind = kKinds.at(kind)});
  add_shared(layer.block, width(config["moe_shared_expert_intermediate_size"]));
  make_latent(layer.block, config["moe_latent_size"]);
  layer.selection_bias = true;
  layer.dense_biases = config["mlp_bias"].flag_or(false);
  return layer;
}

MoeLayer minimax_m2(const JsonField& config, int /*index*/) {
  require_if_given(config["scoring_func"], "sigmoid");
  MoeLayer layer = routed(config, "intermediate_size", "minimax");
  layer.selection_bias = config["use_routing_bias"].flag_or(true);
  return layer;
}

MoeLayer minimax_m3(const JsonField& config, int /*index*/) {
  require_if_given(config["scoring_func"], "sigmoid");
  MoeLayer layer = routed(config, "intermediate_size", "minimax", offset_swiglu(config));
  layer.block.routing.scale = config["routed_scaling_factor"].number();
  add_shared(layer.block, config["shared_intermediate_size"].integer(0, kMaxWidth));
  layer.selection_bias = config["use_routing_bias"].flag_or(true);
  return layer;
}

MoeLayer step3p5(const JsonField& config, int index) {
  require_if_given(config["moe_router_activation"], "sigmoid");
  const auto activation = [&](const JsonField& limits) -> Activation {
    const float limit = limit_or_none(limits.given() ? moe_layers::entry_for(limits, index) : limits);
    return {.kind = limit == Activation::kUnbounded ? Kind::swiglu : Kind::step_swiglu, .limit = limit};
  };
  MoeLayer layer = routed(config, "moe_intermediate_size", "minimax", activation(config["swiglu_limits"]));
  layer.block.routing.scale = config["moe_router_scaling_factor"].number_or(1);
  layer.block.routing.renormalize = config["norm_expert_weight"].flag_or(true);
  layer.block.shared = {.inter = width(config.any_of({"share_expert_dim", "share_expert_dims"})),
                        .activation = activation(config["swiglu_limits_shared"])};
  layer.selection_bias = config["use_moe_router_bias"].flag_or(true);
  layer.dense_biases = config["mlp_bias"].flag_or(false);
  return layer;
}

MoeLayer gpt_oss(const JsonField& config, int /*index*/) {
  MoeLayer layer = routed(config, "intermediate_size", "gpt_oss", offset_swiglu(config));
  layer.router_bias = true;
  layer.expert_biases = true;
  return layer;
}

MoeLayer llama4(const JsonField& config, int /*index*/) {
  MoeLayer layer = routed(config, "intermediate_size", "llama4");
  layer.block.experts.weight_on_input = true;
  add_shared(layer.block, layer.block.experts.inter);
  return layer;
}

// The dense MLP beside the experts has norms of its own, and so is no part of the block.
MoeLayer gemma4(const JsonField& config, int /*index*/) {
  const Activation activation = gated_activation(config["hidden_activation"]);
  MoeLayer layer = routed(config, "moe_intermediate_size", "gemma4", activation);
  layer.block.router_norm_epsilon = config["rms_norm_eps"].number();
  return layer;
}

MoeLayer ernie4_5_moe(const JsonField& config, int /*index*/) {
  MoeLayer layer = routed(config, "moe_intermediate_size", "ernie");
  add_shared_by_count(layer.block, config["moe_num_shared_experts"]);
  layer.selection_bias = true;
  layer.dense_biases = config["use_bias"].flag_or(false);
  return layer;
}

// The published config has no `hidden_act`.
MoeLayer longcat_flash(const JsonField& config, int /*index*/) {
  require_if_given(config["hidden_act"], "silu");
  require_if_given(config["zero_expert_type"], "identity");
  MoeLayer layer = routed(config, "expert_ffn_hidden_size", "longcat", Activation{});
  layer.block.routing.scale = config["routed_scaling_factor"].number();
  if (const int identities = config["zero_expert_num"].integer_or(0, 0, kMaxExperts); identities > 0) {
    layer.block.experts.identity_ids = {.first = layer.block.experts.experts, .count = identities};
  }
  layer.selection_bias = true;
  return layer;
}

constexpr MlpNames kSplit{.gate = "experts.*.gate_proj.weight",
                          .up = "experts.*.up_proj.weight",
                          .down = "experts.*.down_proj.weight"};
constexpr MlpNames kNumbered{
    .gate = "experts.*.w1.weight", .up = "experts.*.w3.weight", .down = "experts.*.w2.weight"};
constexpr MlpNames kSharedExpert{.gate = "shared_expert.gate_proj.weight",
                                 .up = "shared_expert.up_proj.weight",
                                 .down = "shared_expert.down_proj.weight"};
constexpr MlpNames kSharedExperts{.gate = "shared_experts.gate_proj.weight",
                                  .up = "shared_experts.up_proj.weight",
                                  .down = "shared_experts.down_proj.weight"};

constexpr MlpNames stacked(Orientation orientation = Orientation::out_in,
                           GateUpOrder order = GateUpOrder::gate_first) {
  return {.gate_up = "experts.gate_up_proj",
          .down = "experts.down_proj",
          .orientation = orientation,
          .order = order};
}

std::vector<Family> make_families() {
  const std::vector<std::string_view> sparse_block = {"block_sparse_moe.", "mlp."};
  const std::vector<MlpNames> split = {kSplit, stacked()};
  const std::vector<MlpNames> numbered = {kNumbered, stacked(), kSplit};
  const TensorNames qwen{
      .experts = split, .shared = {kSharedExpert}, .shared_gate = "shared_expert_gate.weight"};
  const TensorNames deepseek{.experts = split, .shared = {kSharedExperts}};
  const TensorNames minimax{
      .block = sparse_block,
      .selection_bias = {"e_score_correction_bias", "gate.e_score_correction_bias"},
      .experts = numbered,
      .shared = {kSharedExperts,
                 {.gate_up = "shared_experts.gate_up_proj.weight", .down = kSharedExperts.down}}};
  return {
      {"mixtral", {"mixtral"}, moe_layers::all, mixtral, {.block = sparse_block, .experts = numbered}},
      {"phimoe",
       {"phimoe"},
       moe_layers::all,
       phimoe,
       {.block = sparse_block, .router = {"gate.weight", "router.weight"}, .experts = numbered}},
      {"olmoe", {"olmoe"}, moe_layers::all, olmoe, {.experts = split}},
      {"qwen2_moe", {"qwen2_moe"}, moe_layers::qwen, qwen2_moe, qwen},
      {"qwen3_moe", {"qwen3_moe"}, moe_layers::qwen, qwen3_moe, {.experts = split}},
      {"qwen3_vl_moe",
       {"qwen3_vl_moe", "qwen3_vl_moe_text"},
       moe_layers::qwen,
       qwen3_vl_moe,
       {.experts = {stacked(Orientation::either), kSplit}}},
      {"qwen3_next", {"qwen3_next"}, moe_layers::qwen, qwen3_next, qwen},
      {"qwen3_5_moe", {"qwen3_5_moe", "qwen3_5_moe_text"}, moe_layers::all, qwen3_5_moe, qwen},
      {"deepseek_v2", {"deepseek_v2"}, moe_layers::deepseek, deepseek_v2, deepseek},
      {"deepseek_v3",
       {"deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"},
       moe_layers::deepseek,
       deepseek_v3,
       deepseek},
      {"deepseek_v4",
       {"deepseek_v4"},
       moe_layers::all,
       deepseek_v4,
       {.block = {"ffn.", "mlp."},
        .selection_bias = {"gate.bias", "gate.e_score_correction_bias"},
        .experts = numbered,
        .shared = {{.gate = "shared_experts.w1.weight",
                    .up = "shared_experts.w3.weight",
                    .down = "shared_experts.w2.weight"},
                   kSharedExperts},
        .expert_table = "gate.tid2eid"}},
      {"mistral4", {"mistral4"}, moe_layers::deepseek, mistral4, deepseek},
      {"kimi_k3",
       {"kimi_k3", "kimi_linear"},
       moe_layers::deepseek,
       kimi_k3,
       {.block = sparse_block,
        .experts = numbered,
        .shared = {kSharedExperts},
        .latent_in = "routed_expert_down_proj.weight",
        .latent_norm = "routed_expert_norm.weight",
        .latent_out = "routed_expert_up_proj.weight"}},
      {"nemotron_h",
       {"nemotron_h"},
       moe_layers::nemotron,
       nemotron_h,
       {.block = {"mixer."},
        .experts = {{.up = kSplit.up, .down = kSplit.down},
                    {.up = "experts.up_proj", .down = "experts.down_proj"}},
        .shared = {{.up = kSharedExperts.up, .down = kSharedExperts.down}},
        .latent_in = "fc1_latent_proj.weight",
        .latent_out = "fc2_latent_proj.weight"}},
      {"minimax_m2", {"minimax_m2"}, moe_layers::all, minimax_m2, minimax},
      {"minimax_m3", {"minimax_m3_vl", "minimax_m3_vl_text"}, moe_layers::minimax_m3, minimax_m3, minimax},
      {"step3p5",
       {"step3p5", "step3p7"},
       moe_layers::step,
       step3p5,
       {.block = {""},
        .router = {"moe.gate.weight", "mlp.gate.weight"},
        .selection_bias = {"moe.router_bias", "mlp.gate.e_score_correction_bias"},
        .experts =
            {{.gate = "moe.gate_proj.weight", .up = "moe.up_proj.weight", .down = "moe.down_proj.weight"},
             {.gate_up = "mlp.experts.gate_up_proj", .down = "mlp.experts.down_proj"}},
        .shared = {{.gate = "share_expert.gate_proj.weight",
                    .up = "share_expert.up_proj.weight",
                    .down = "share_expert.down_proj.weight"},
                   {.gate = "mlp.shared_experts.gate_proj.weight",
                    .up = "mlp.shared_experts.up_proj.weight",
                    .down = "mlp.shared_experts.down_proj.weight"}}}},
      {"gpt_oss",
       {"gpt_oss"},
       moe_layers::all,
       gpt_oss,
       {.router = {"router.weight"}, .experts = {stacked(Orientation::in_out, GateUpOrder::interleaved)}}},
      {"llama4",
       {"llama4", "llama4_text"},
       moe_layers::llama4,
       llama4,
       {.block = {"feed_forward."},
        .router = {"router.weight"},
        .experts = {stacked(Orientation::in_out), kSplit},
        .shared = {kSharedExpert}}},
      {"granitemoe",
       {"granitemoe"},
       moe_layers::all,
       mixtral,
       {.block = {"block_sparse_moe."},
        .router = {"router.layer.weight", "router.weight"},
        .experts = {{.gate_up = "input_linear.weight", .down = "output_linear.weight"}, stacked()}}},
      {"gemma4",
       {"gemma4", "gemma4_text"},
       moe_layers::gemma4,
       gemma4,
       {.block = {""},
        .router = {"router.proj.weight"},
        .experts = {stacked(), kSplit},
        .expert_scale = "router.per_expert_scale",
        .router_input_scale = "router.scale"}},
      {"ernie4_5_moe",
       {"ernie4_5_moe"},
       moe_layers::ernie,
       ernie4_5_moe,
       {.selection_bias = {"moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"},
        .experts = split,
        .shared = {kSharedExperts}}},
      {"longcat_flash",
       {"longcat_flash"},
       moe_layers::longcat,
       longcat_flash,
       {.router = {"router.classifier.weight"},
        .selection_bias = {"router.e_score_correction_bias"},
        .experts = split}},
  };
}

}  // namespace

std::span<const Family> all_families() {
  static const std::vector<Family> families = make_families();
  return families;
}

const Family& family_named(std::string_view name) {
  const std::span<const Family> families = all_families();
  const auto found = std::ranges::find(families, name, &Family::name);
  if (found == families.end()) fail("unknown model family '{}'", name);
  return *found;
}

// The outer type goes first: a text model may borrow the type of an older family.
const Family* family_of(std::string_view outer_type, std::string_view inner_type) {
  for (const std::string_view type : {outer_type, inner_type}) {
    for (const Family& family : all_families()) {
      if (std::ranges::count(family.model_types, type) > 0) return &family;
    }
  }
  return nullptr;
}

}  // namespace moekit::models
