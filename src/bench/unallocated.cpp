#include "bench/unallocated.h"

#include "layer/input_scale.h"

namespace moekit::bench {
namespace {

// Aligned as a Buffer is.
void* nowhere() {
  alignas(256) static std::byte start{};
  return &start;
}

Projection matrices(const Shape& shape, Device device, std::int64_t outputs, std::int64_t inputs) {
  const Format format = shape.spec->format;
  const std::int64_t experts = shape.spec->experts;
  const DType type = shape.spec.io_type();
  const TensorView bias = shape.bias ? TensorView(nowhere(), type, {experts, outputs}) : TensorView();
  const TensorView plain = shape.layout.transposed
                               ? TensorView(nowhere(), type, {experts, inputs, outputs}).transposed(1, 2)
                               : TensorView(nowhere(), type, {experts, outputs, inputs});
  if (!is_quantized(format)) return {plain, bias};

  Projection result = quantized_layout(format, plain, shape.groups).projection(bias);
  result.packing = packing_for(device, format, outputs, inputs);
  if (result.packing != Packing::plain) {
    result.weight = {nullptr, DType::uint8, {experts, packed_bytes(device, format, outputs, inputs)}};
    if (format != Format::int4) result.scales = {};
  }
  for (TensorView* tensor : {&result.weight, &result.scales, &result.zero_points, &result.global_scales}) {
    if (tensor->given()) tensor->data = nowhere();
  }
  return result;
}

}  // namespace

ExpertWeights unallocated_weights(const Shape& shape, Device device) {
  const LayerSpec& spec = shape.spec;
  const Projection down = matrices(shape, device, spec->hidden, spec->inter);
  if (spec->activation.gated() && !is_quantized(spec->format)) {
    return ExpertWeights::fused(
        matrices(shape, device, shape.first_rows(), spec->hidden), down,
        shape.layout.interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first);
  }
  ExpertWeights weights{.up = matrices(shape, device, spec->inter, spec->hidden), .down = down};
  if (spec->activation.gated()) weights.gate = weights.up;
  if (has_static_scale(spec->input_format)) {
    weights.gate_up_input.scale = weights.down_input.scale = {nowhere(), DType::fp32, {spec->experts}};
  }
  return weights;
}

Batch unallocated_batch(const LayerSpec& spec, std::int64_t tokens) {
  const MutableTensorView rows(nowhere(), spec.io_type(), {tokens, spec->hidden});
  return {.x = rows,
          .topk_ids = {nowhere(), DType::int32, {tokens, spec->top_k}},
          .topk_weights = {nowhere(), DType::fp32, {tokens, spec->top_k}},
          .y = rows};
}

}  // namespace moekit::bench
