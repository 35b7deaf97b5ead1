#include "layer/block_spec.h"

#include <cstdlib>
#include <functional>

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit {
namespace {

void validate_fused_shared(const BlockSpec& spec) {
  if (spec.shared) fail("a block's shared experts are either separate or fused, not both");
  if (spec.latent) fail("shared experts cannot be fused into latent ones, which have another width");
  if (spec.experts.identity_ids.count > 0) {
    fail("fused shared experts and identity experts cannot both take the ids after the routed ones");
  }
}

// Runs `check`, and says which part of the block a refusal is about.
template <typename Check>
void check_part(std::string_view part, const Check& check) {
  try {
    check();
  } catch (const InvalidInput& error) {
    fail("{}: {}", part, error.what());
  }
}

void check_absent(std::string_view name, bool given, std::string_view missing_part) {
  if (given) fail("{} was given, but the block has no {}", name, missing_part);
}

bool given(const Linear& linear) { return linear.weight.given() || linear.bias.given(); }

void check_floats(std::string_view name, const TensorView& tensor,
                  std::initializer_list<std::int64_t> shape) {
  check_shape(name, tensor, shape);
  check_float(name, tensor);
}

void check_linear(std::string_view name, const Linear& linear, int outputs, int inputs) {
  check_part(name, [&] {
    check_floats("the weight", linear.weight, {outputs, inputs});
    if (linear.bias.given()) check_floats("the bias", linear.bias, {outputs});
  });
}

void check_shared(const BlockSpec& spec, const BlockWeights& weights) {
  if (spec.shared) {
    check_part("the shared expert", [&] { check_weights(shared_layer(spec), weights.shared); });
  } else {
    check_absent("a shared expert's weight", weights.shared.up.weight.given(), "separate shared expert");
  }
  const bool gates_fused = spec.routing.fused_shared > 0 && weights.shared_gate.given();
  if (gates_fused && spec.experts.weight_on_input) {
    fail("shared_gate scales an expert's output, so it cannot gate fused experts that weigh their input");
  }
  if (gates_fused || (spec.shared && spec.shared->gated)) {
    check_floats("shared_gate", weights.shared_gate, {1, spec.hidden});
  } else {
    check_absent("shared_gate", weights.shared_gate.given(), "gated shared expert");
  }
}

void check_latent(const BlockSpec& spec, const BlockWeights& weights) {
  if (spec.latent) {
    check_linear("latent_in", weights.latent_in, spec.experts.hidden, spec.hidden);
    check_linear("latent_out", weights.latent_out, spec.hidden, spec.experts.hidden);
  } else {
    check_absent("a latent projection", given(weights.latent_in) || given(weights.latent_out),
                 "latent experts");
  }
  if (spec.latent_norm_epsilon) {
    check_floats("latent_norm", weights.latent_norm, {spec.experts.hidden});
  } else {
    check_absent("latent_norm", weights.latent_norm.given(), "latent_norm_epsilon");
  }
}

// For matrices of one shape and type. They may be different columns of one wider matrix.
bool overlap(const TensorView& first, const TensorView& second) {
  if (first.elements() == 0) return false;
  const bool first_is_lower = std::less<>()(first.data, second.data);
  const TensorView& lower = first_is_lower ? first : second;
  const std::int64_t distance =
      std::abs(reinterpret_cast<std::intptr_t>(first.data) - reinterpret_cast<std::intptr_t>(second.data)) /
      size_of(first.dtype);
  const std::int64_t width = lower.shape[1];
  const std::int64_t pitch = lower.strides[0];
  if (distance >= (lower.shape[0] - 1) * pitch + width) return false;
  if (first.strides[0] != second.strides[0] || pitch == 0) return true;
  return distance % pitch < width || distance % pitch + width > pitch;
}

}  // namespace

void BlockSpec::validate() const {
  static_cast<void>(LayerSpec(experts));
  check_range("hidden", hidden, 1, kMaxWidth);
  if (!latent && hidden != experts.hidden) {
    fail("the block is {} wide and its experts are {}, but it is not latent", hidden, experts.hidden);
  }
  if (experts.first_expert != 0) {
    fail("a block holds all its experts, so first_expert must be 0, got {}", experts.first_expert);
  }
  check_range("fused_shared", routing.fused_shared, 0, experts.experts - 1);
  routing.validate(router_outputs());
  if (experts.top_k != routing.top_k + routing.fused_shared) {
    fail("the experts' top_k must be the routing's {} plus {} fused shared experts, got {}", routing.top_k,
         routing.fused_shared, experts.top_k);
  }
  if (routing.fused_shared > 0) validate_fused_shared(*this);
  if (experts.identity_ids.count > 0 && experts.identity_ids.first != experts.experts) {
    fail("identity_ids must start at {}, after the experts, got {}", experts.experts,
         experts.identity_ids.first);
  }
  if (shared) check_part("the shared expert", [&] { shared_layer(*this); });
  if (latent_norm_epsilon && !latent) fail("latent_norm_epsilon is set, but the block is not latent");
  check_not_negative("latent_norm_epsilon", latent_norm_epsilon.value_or(0));
  check_not_negative("router_norm_epsilon", router_norm_epsilon.value_or(0));
}

LayerSpec shared_layer(const BlockSpec& spec) {
  const SharedExpert& shared = spec.shared.value();
  return LayerSpec({.experts = 1,
                    .top_k = 1,
                    .hidden = spec.hidden,
                    .inter = shared.inter,
                    .activation = shared.activation,
                    .format = shared.format.value_or(spec.experts.format),
                    .io_type = LayerSpec(spec.experts).io_type(),
                    .input_format = shared.input_format,
                    .transforms_inputs = shared.transforms_inputs});
}

void check_block_weights(const BlockSpec& spec, const BlockWeights& weights) {
  check_linear("the router", weights.router, spec.router_outputs(), spec.hidden);
  if (spec.router_norm_epsilon) {
    check_floats("router_input_scale", weights.router_input_scale, {spec.hidden});
  } else {
    check_absent("router_input_scale", weights.router_input_scale.given(), "router_norm_epsilon");
  }
  check_weights(LayerSpec(spec.experts), weights.experts);
  check_shared(spec, weights);
  check_latent(spec, weights);
}

void check_block_batch(const BlockSpec& spec, const BlockBatch& batch) {
  check_tokens(batch.x, batch.y, spec.hidden, LayerSpec(spec.experts).io_type());
  const std::int64_t tokens = batch.x.shape[0];
  if (overlap(batch.x, batch.y)) fail("y overlaps x, which a block reads again after it writes y");
  if (batch.router_input.given()) {
    check_rows("router_input", batch.router_input, tokens, spec.hidden);
    check_float("router_input", batch.router_input);
  }
  if (batch.token_ids.given()) check_shape("token_ids", batch.token_ids, {tokens});
}

}  // namespace moekit
