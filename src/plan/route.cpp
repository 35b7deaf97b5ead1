#include "cpu/route.h"

#include <limits>

#include "cuda/route.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "plan/devices.h"

namespace moekit {
namespace {

void check_optional_floats(std::string_view name, const TensorView& vector, std::int64_t length) {
  if (!vector.given()) return;
  check_shape(name, vector, {length});
  check_float(name, vector);
}

void check_table(const Routing& routing, const RouteTensors& tensors) {
  const TensorView& table = tensors.expert_table;
  if (!table.given()) fail("token_ids were given without an expert_table");
  if (table.rank != 2)
    fail("expert_table must be [vocabulary, {}], got {}", routing.top_k, table.shape_text());
  check_shape("expert_table", table, {table.shape[0], routing.top_k});
  check_integer("expert_table", table);
  check_shape("token_ids", tensors.token_ids, {tensors.logits.shape[0]});
  check_integer("token_ids", tensors.token_ids);
  if (tensors.selection_bias.given() || routing.groups > 1) {
    fail("an expert_table makes the choice, so there can be no selection_bias and no groups");
  }
}

void check_tensors(const Routing& routing, const RouteTensors& tensors) {
  const TensorView& logits = tensors.logits;
  if (logits.rank != 2) fail("logits must be [tokens, experts], got {}", logits.shape_text());
  const std::int64_t tokens = logits.shape[0];
  const std::int64_t experts = logits.shape[1];
  check_range("the number of tokens", tokens, 0, std::numeric_limits<std::int32_t>::max());
  check_range("the width of the logits", experts, 1, kMaxRouterOutputs);
  routing.validate(static_cast<int>(experts));
  check_shape("logits", logits, {tokens, experts});
  check_float("logits", logits);

  const int slots = routing.top_k + routing.fused_shared;
  check_shape("topk_ids", tensors.topk_ids, {tokens, slots});
  check_integer("topk_ids", tensors.topk_ids);
  check_contiguous("topk_ids", tensors.topk_ids);
  check_shape("topk_weights", tensors.topk_weights, {tokens, slots});
  check_type("topk_weights", tensors.topk_weights, DType::fp32);
  check_contiguous("topk_weights", tensors.topk_weights);

  check_optional_floats("selection_bias", tensors.selection_bias, experts);
  check_optional_floats("expert_scale", tensors.expert_scale, experts);
  check_optional_floats("shared_gate_logits", tensors.shared_gate_logits, tokens);
  if (tensors.shared_gate_logits.given() && routing.fused_shared == 0) {
    fail("shared_gate_logits were given, but fused_shared is 0");
  }
  if (tensors.expert_table.given() || tensors.token_ids.given()) check_table(routing, tensors);
  if (routing.scoring == Routing::Scoring::sparsemixer &&
      (tensors.selection_bias.given() || tensors.expert_table.given())) {
    fail("sparsemixer chooses by the logits alone, so it takes no selection_bias and no expert_table");
  }
}

}  // namespace

void route(Device device, const Routing& routing, const RouteTensors& tensors, const Execution& execution) {
  require_available(device);
  check_tensors(routing, tensors);
  if (tensors.logits.shape[0] == 0) return;
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::route(device.index, routing, tensors, execution);
#endif
  cpu::route(routing, tensors, execution);
}

}  // namespace moekit
