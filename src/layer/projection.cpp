#include "layer/projection.h"

namespace moekit {

ScaleGrid usual_grid(Format format) {
  switch (format) {
    case Format::fp8:
      return {128, 128};
    case Format::fp8_tensor:
      return {ScaleGrid::kWhole, ScaleGrid::kWhole};
    case Format::mxfp8:
    case Format::mxfp4:
      return {1, 32};
    case Format::nvfp4:
      return {1, 16};
    case Format::int4:
      return {1, 128};
    default:
      return {1, ScaleGrid::kWhole};
  }
}

DType usual_scale_type(Format format) {
  if (format == Format::mxfp8 || format == Format::mxfp4) return DType::e8m0;
  if (format == Format::nvfp4) return DType::fp8_e4m3;
  return format == Format::int4 ? DType::bf16 : DType::fp32;
}

Projection slice_experts(const Projection& projection, std::int64_t first, std::int64_t count) {
  Projection part = projection;
  for (TensorView* tensor :
       {&part.weight, &part.bias, &part.scales, &part.zero_points, &part.global_scales}) {
    *tensor = tensor->slice(0, first, count);
  }
  return part;
}

ExpertWeights slice_experts(const ExpertWeights& weights, std::int64_t first, std::int64_t count) {
  const auto slice_transform = [&](const InputTransform& transform) {
    return InputTransform{transform.order.slice(0, first, count), transform.pre_scale.slice(0, first, count),
                          transform.scale.slice(0, first, count)};
  };
  return {slice_experts(weights.gate, first, count), slice_experts(weights.up, first, count),
          slice_experts(weights.down, first, count), slice_transform(weights.gate_up_input),
          slice_transform(weights.down_input)};
}

}  // namespace moekit
