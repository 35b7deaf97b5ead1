#include "models/flops/description.h"

#include <fmt/format.h>

#include <algorithm>

#include "layer/fail.h"
#include "models/family.h"
#include "models/flops/backbones.h"

namespace moekit::models {
namespace {

constexpr int kMaxMtpDepths = 64;

void append(Blocks& blocks, const Blocks& more) { blocks.insert(blocks.end(), more.begin(), more.end()); }

const Backbone& find_backbone(const JsonField& root, const JsonField& text) {
  const std::string outer = root["model_type"].text();
  const std::string inner = text["model_type"].text();
  const Family* family = family_of(outer, inner);
  std::vector<std::string_view> known;
  std::string_view unknown = inner;
  for (const Backbone& backbone : all_backbones()) {
    known.insert(known.end(), backbone.model_types.begin(), backbone.model_types.end());
    if (std::ranges::count(backbone.model_types, inner) == 0) continue;
    if (backbone.family == (family != nullptr ? family->name : "")) return backbone;
    // The text model only borrows the type of an older family.
    unknown = outer;
  }
  std::ranges::sort(known);
  fail<Unsupported>("{}: moekit cannot count model_type '{}'; it knows the text models {}", root.source(),
                    unknown, fmt::join(known, ", "));
}

// Puts the layers together from the backbone's blocks and the family's.
class LayerReader {
 public:
  LayerReader(JsonField config, const Backbone& backbone)
      : config_(std::move(config)),
        backbone_(backbone),
        family_(backbone.family.empty() ? nullptr : &family_named(backbone.family)),
        has_experts_(family_ != nullptr
                         ? family_->find_moe_layers(config_)
                         : std::vector<bool>(config_["num_hidden_layers"].integer(1, kMaxLayers))) {}

  [[nodiscard]] std::vector<Blocks> decoder() const {
    if (backbone_.mixer == nullptr) return single_blocks("layers_block_type", "hybrid_override_pattern");
    std::vector<Blocks> layers(has_experts_.size());
    for (int index = 0; index < std::ssize(layers); ++index)
      layers[index] = layer({index}, has_experts_[index]);
    return layers;
  }

  [[nodiscard]] Blocks mtp_layer(int depth) const {
    if (backbone_.mixer != nullptr) {
      // Step's are dense. Elsewhere they go on as the decoder ends.
      const bool has_experts = has_experts_.back() && backbone_.family != "step3p5";
      return layer({.index = static_cast<int>(has_experts_.size()) + depth, .mtp = true}, has_experts);
    }
    Blocks blocks;
    for (const Blocks& single : single_blocks("mtp_layers_block_type", "mtp_hybrid_override_pattern")) {
      append(blocks, single);
    }
    return blocks;
  }

  [[nodiscard]] ModelBlock norms(int count) const {
    return {.kind = "norms",
            .other_params = count * hidden_size(config_) * (backbone_.norms_have_biases ? 2 : 1)};
  }

  [[nodiscard]] bool flag(std::string_view key) const { return !key.empty() && config_[key].flag_or(false); }

 private:
  [[nodiscard]] Blocks experts(int index) const {
    const MoeLayer moe = family_->read_layer(config_, std::min<int>(index, has_experts_.size() - 1));
    const LayerFields& routed = moe.block.experts;
    if (routed.top_k > routed.experts) {
      fail("{}: a token cannot choose {} of {} experts", config_.source(), routed.top_k, routed.experts);
    }
    return mixture_of_experts(moe);
  }

  [[nodiscard]] ModelBlock dense(bool gated) const {
    return dense_mlp(hidden_size(config_), config_[backbone_.dense_width].integer(1, kMaxWidth), gated,
                     flag(backbone_.dense_bias));
  }

  [[nodiscard]] Blocks layer(LayerPlace place, bool has_experts) const {
    Blocks blocks = backbone_.mixer(config_, place);
    append(blocks, has_experts ? experts(place.index) : Blocks{dense(true)});
    blocks.push_back(norms(2));
    return blocks;
  }

  // Nemotron-H's layers, from transformers' list or the published string.
  [[nodiscard]] std::vector<Blocks> single_blocks(std::string_view list_key,
                                                  std::string_view pattern_key) const {
    const JsonField field = config_[config_[list_key].given() ? list_key : pattern_key];
    std::string pattern = field.is_list() ? "" : field.text();
    if (field.is_list()) {
      for (const JsonField& type : field.list()) {
        pattern +=
            "MM**E-"[type.choice({"linear_attention", "mamba", "full_attention", "attention", "moe", "mlp"})];
      }
    }
    if (pattern.empty() || std::ssize(pattern) > kMaxLayers ||
        pattern.find_first_not_of("M*E-") != std::string::npos) {
      field.must_be(fmt::format("from 1 to {} layers, each M, *, E or -", kMaxLayers));
    }
    std::vector<Blocks> layers;
    for (const char letter : pattern) {
      Blocks& blocks = layers.emplace_back();
      if (letter == 'M') blocks = {mamba2(config_)};
      if (letter == '*') blocks = {nemotron_attention(config_)};
      if (letter == 'E') blocks = experts(0);
      if (letter == '-') blocks = {dense(false)};
      blocks.push_back(norms(1));
    }
    return layers;
  }

  JsonField config_;
  const Backbone& backbone_;
  const Family* family_;
  std::vector<bool> has_experts_;
};

int mtp_depths(const JsonField& config) {
  if (!config["use_mtp"].flag_or(true)) return 0;
  return config.any_of({"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"})
      .integer_or(0, 0, kMaxMtpDepths);
}

}  // namespace

Description describe(const JsonField& root) {
  const bool nested = root["text_config"].given();
  const JsonField text = nested ? root["text_config"] : root;
  const Backbone& backbone = find_backbone(root, text);
  const LayerReader reader(text, backbone);
  const std::int64_t hidden = hidden_size(text);
  const std::int64_t vocabulary = text["vocab_size"].integer(1, kMaxVocabulary);
  // The outer model holds the head, and so has the last word.
  const bool tied =
      root["tie_word_embeddings"].flag_or(text["tie_word_embeddings"].flag_or(backbone.tied_by_default));

  const ModelBlock shared_head{"head", {{"lm_head", hidden, vocabulary, false, Weight::Adapter::never, 0}}};
  ModelBlock head = shared_head;
  head.other_params = (tied ? 0 : hidden * vocabulary) + (reader.flag(backbone.head_bias) ? vocabulary : 0);

  Description model{.model_type = text["model_type"].text(),
                    .outer_type = nested ? root["model_type"].text() : "",
                    .embedding = {.kind = "embedding", .other_params = hidden * vocabulary},
                    .layers = reader.decoder(),
                    .output = {reader.norms(1), head},
                    .mtp = {}};
  for (int depth = 0; depth < mtp_depths(text); ++depth) {
    append(model.mtp, reader.mtp_layer(depth));
    append(model.mtp, {{"mtp_projection", {{"eh_proj", 2 * hidden, hidden}}}, reader.norms(3), shared_head});
  }
  return model;
}

}  // namespace moekit::models
