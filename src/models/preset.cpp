#include "models/preset.h"

#include <array>

#include "layer/fail.h"
#include "models/config.h"

namespace moekit::models {
namespace {

constexpr std::array kShipped = {
#include "shipped_presets.inc"
};

// Adds the file's name to what `parse` says of the field's text.
template <typename Parse>
auto parse_field(const JsonField& field, std::string_view absent, Parse parse) {
  const std::string text = field.text_or(absent);
  try {
    return parse(text);
  } catch (const InvalidInput& error) {
    fail("{}: {}", field.source(), error.what());
  }
}

std::optional<float> optional_number(const JsonField& field) {
  return field.given() ? std::optional(field.number()) : std::nullopt;
}

Routing read_routing(const JsonField& fields, int slots) {
  fields.refuse_keys_other_than({"method", "scale", "groups", "kept_groups", "fused_shared", "bias",
                                 "selection_bias", "norm_epsilon", "weight_on_input"});
  const int fused_shared = fields["fused_shared"].integer_or(0, 0, slots - 1);
  Routing routing = parse_field(fields["method"], "renormalize", [&](std::string_view name) {
    return Routing::method(name, slots - fused_shared);
  });
  routing.fused_shared = fused_shared;
  routing.scale = fields["scale"].number_or(1);
  routing.groups = fields["groups"].integer_or(1, 1, kMaxExperts);
  routing.kept_groups = fields["kept_groups"].integer_or(routing.groups, 1, routing.groups);
  return routing;
}

}  // namespace

std::span<const ShippedPreset> shipped_presets() { return kShipped; }

Model read_preset(const JsonField& root) {
  root.refuse_keys_other_than({"description", "experts", "top_k", "hidden", "inter", "activation",
                               "expert_biases", "routing", "shared", "latent"});
  const JsonField routing = root["routing"];
  const JsonField latent = root["latent"];
  latent.refuse_keys_other_than({"hidden", "norm_epsilon"});
  const LayerFields experts{.experts = root["experts"].integer(1, kMaxExperts),
                            .top_k = root["top_k"].integer(1, kMaxTopK),
                            .hidden = (latent.given() ? latent : root)["hidden"].integer(1, kMaxWidth),
                            .inter = root["inter"].integer(1, kMaxWidth),
                            .activation = parse_field(root["activation"], "swiglu", Activation::parse),
                            .weight_on_input = routing["weight_on_input"].flag_or(false)};
  BlockSpec block{.hidden = root["hidden"].integer(1, kMaxWidth),
                  .experts = experts,
                  .routing = read_routing(routing, experts.top_k),
                  .latent = latent.given(),
                  .latent_norm_epsilon = optional_number(latent["norm_epsilon"]),
                  .router_norm_epsilon = optional_number(routing["norm_epsilon"])};
  if (const JsonField shared = root["shared"]; shared.given()) {
    shared.refuse_keys_other_than({"inter", "gated"});
    block.shared = {.inter = shared["inter"].integer(1, kMaxWidth),
                    .activation = experts.activation,
                    .gated = shared["gated"].flag_or(false)};
  }
  validate_from(root.source(), block);
  const MoeLayer layer{.block = block,
                       .router_bias = routing["bias"].flag_or(false),
                       .selection_bias = routing["selection_bias"].flag_or(false),
                       .expert_biases = root["expert_biases"].flag_or(false)};
  return {.name = root.source(), .description = root["description"].text_or(""), .layers = {layer}};
}

}  // namespace moekit::models
