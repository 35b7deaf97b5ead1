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

ExpertWeights slice_experts(const ExpertWeights& weights, std::int64_t first, std::int64_t count) {
  ExpertWeights part = weights;
  for_each_tensor(part, [&](TensorView& tensor) { tensor = tensor.slice(0, first, count); });
  return part;
}

}  // namespace moekit
