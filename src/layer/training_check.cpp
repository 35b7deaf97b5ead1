#include "layer/training_check.h"

#include <cmath>
#include <cstdint>

#include "layer/check.h"
#include "layer/fail.h"

namespace moekit {
namespace {

struct Named {
  std::string_view name;
  const TensorView& tensor;
};

void check_adapter(const LayerSpec& spec, const Named& a, const Named& b, std::int64_t outputs,
                   std::int64_t inputs) {
  if (!a.tensor.given()) {
    if (b.tensor.given()) fail("{} needs {}", b.name, a.name);
    return;
  }
  if (a.tensor.rank != 3)
    fail("{} must be [{}, rank, {}], got {}", a.name, spec->experts, inputs, a.tensor.shape_text());
  const std::int64_t rank = a.tensor.shape[1];
  check_shape(a.name, a.tensor, {spec->experts, rank, inputs});
  check_shape(b.name, b.tensor, {spec->experts, outputs, rank});
  check_type(a.name, a.tensor, spec.io_type());
  check_type(b.name, b.tensor, spec.io_type());
}

void check_rank_and_scale(const Named& a, float scale, int max_rank) {
  if (!a.tensor.given()) return;
  if (a.tensor.shape[1] < 1 || a.tensor.shape[1] > max_rank)
    fail("the rank of {} must be from 1 to the plan's max_rank, {}, got {}", a.name, max_rank,
         a.tensor.shape[1]);
  if (!std::isfinite(scale)) fail("the scale of {} must be finite, got {}", a.name, scale);
}

void check_gradient(std::string_view name, const TensorView& gradient, const TensorView& tensor) {
  if (!gradient.given()) return;
  if (!tensor.given()) fail("{} was asked for, but there is no such tensor", name);
  if (!is_float(tensor.dtype)) fail("{} was asked for, but quantised weights are frozen", name);
  if (tensor.rank == 2) {
    check_shape(name, gradient, {tensor.shape[0], tensor.shape[1]});
  } else {
    check_shape(name, gradient, {tensor.shape[0], tensor.shape[1], tensor.shape[2]});
  }
  check_type(name, gradient, tensor.dtype);
  for (int dim = 0; dim < gradient.rank; ++dim) {
    if (gradient.shape[dim] > 1 && gradient.strides[dim] == 0 && gradient.elements() > 0)
      fail("the elements of {} overlap: it has a stride of 0", name);
  }
}

void check_token_gradient(std::string_view name, const TensorView& gradient, const TensorView& tensor) {
  check_gradient(name, gradient, tensor);
  if (!gradient.given()) return;
  check_rows(name, gradient, tensor.shape[0], tensor.shape[1]);
  if (gradient.shape[0] > 1 && gradient.strides[0] < gradient.shape[1])
    fail("the rows of {} overlap: they lie {} apart", name, gradient.strides[0]);
}

}  // namespace

void check_adapters(const LayerSpec& spec, const Adapters& adapters, int max_rank) {
  const Named gate_up_a{"the gate_up adapter's A", adapters.gate_up_a};
  const Named down_a{"the down adapter's A", adapters.down_a};
  if (spec->activation.gated()) {
    check_adapter(spec, gate_up_a, {"the gate adapter's B", adapters.gate_b}, spec->inter, spec->hidden);
  } else if (adapters.gate_b.given()) {
    fail("activation {} has no gate, but a gate adapter was given", spec->activation.name());
  }
  check_adapter(spec, gate_up_a, {"the up adapter's B", adapters.up_b}, spec->inter, spec->hidden);
  check_adapter(spec, down_a, {"the down adapter's B", adapters.down_b}, spec->hidden, spec->inter);
  check_rank_and_scale(gate_up_a, adapters.gate_up_scale, max_rank);
  check_rank_and_scale(down_a, adapters.down_scale, max_rank);
}

void check_saved(const void* saved) {
  if (reinterpret_cast<std::uintptr_t>(saved) % 16 != 0) fail("saved must be aligned to 16 bytes");
}

void check_backward_batch(const LayerSpec& spec, const BackwardBatch& batch) {
  const TensorView& x = batch.x;
  if (x.rank != 2) fail("x must be [tokens, {}], got {}", spec->hidden, x.shape_text());
  check_rows("x", x, batch.tokens(), spec->hidden);
  check_type("x", x, spec.io_type());
  check_rows("y_gradient", batch.y_gradient, batch.tokens(), spec->hidden);
  check_type("y_gradient", batch.y_gradient, spec.io_type());
  check_rows("topk_ids", batch.topk_ids, batch.tokens(), spec->top_k);
  check_integer("topk_ids", batch.topk_ids);
  check_rows("topk_weights", batch.topk_weights, batch.tokens(), spec->top_k);
  check_float("topk_weights", batch.topk_weights);
  if (batch.tokens() > 0 && batch.saved == nullptr)
    fail("the backward pass needs what the forward pass saved, got a null pointer");
  check_saved(batch.saved);
}

void check_gradients(const ExpertWeights& weights, const Adapters& adapters, const BackwardBatch& batch,
                     const Gradients& gradients) {
  check_token_gradient("the gradient of x", gradients.x, batch.x);
  check_token_gradient("the gradient of topk_weights", gradients.topk_weights, batch.topk_weights);
  check_gradient("the gradient of the gate weight", gradients.gate.weight, weights.gate.weight);
  check_gradient("the gradient of the gate bias", gradients.gate.bias, weights.gate.bias);
  check_gradient("the gradient of the up weight", gradients.up.weight, weights.up.weight);
  check_gradient("the gradient of the up bias", gradients.up.bias, weights.up.bias);
  check_gradient("the gradient of the down weight", gradients.down.weight, weights.down.weight);
  check_gradient("the gradient of the down bias", gradients.down.bias, weights.down.bias);
  const AdapterGradients& wanted = gradients.adapters;
  check_gradient("the gradient of the gate_up adapter's A", wanted.gate_up_a, adapters.gate_up_a);
  check_gradient("the gradient of the gate adapter's B", wanted.gate_b, adapters.gate_b);
  check_gradient("the gradient of the up adapter's B", wanted.up_b, adapters.up_b);
  check_gradient("the gradient of the down adapter's A", wanted.down_a, adapters.down_a);
  check_gradient("the gradient of the down adapter's B", wanted.down_b, adapters.down_b);
}

}  // namespace moekit
