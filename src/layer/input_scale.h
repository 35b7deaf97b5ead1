#pragma once

#include "layer/codecs.h"
#include "moekit/format.h"

// The rules of InputFormat, for the kernels of every device. The reference has its own.
namespace moekit {

// How many adjacent values share a scale, or 0 if a whole row does.
MOEKIT_HOST_DEVICE constexpr int input_group(InputFormat format) {
  if (format == InputFormat::fp8_block || format == InputFormat::fp8_block_e8m0) return 128;
  if (format == InputFormat::mxfp8 || format == InputFormat::mxfp4) return 32;
  return format == InputFormat::nvfp4 ? 16 : 0;
}

// The values are E2M1, not E4M3.
MOEKIT_HOST_DEVICE constexpr bool is_four_bit(InputFormat format) {
  return format == InputFormat::mxfp4 || format == InputFormat::nvfp4;
}

// It reads InputTransform::scale.
MOEKIT_HOST_DEVICE constexpr bool has_static_scale(InputFormat format) {
  return format == InputFormat::fp8_static || format == InputFormat::nvfp4;
}

// value / scale, or 0 if the scale is 0.
MOEKIT_HOST_DEVICE inline float unscaled(float value, float scale) { return scale == 0 ? 0 : value / scale; }

// The scale of a group whose largest magnitude is `largest`. The format is not `plain`.
MOEKIT_HOST_DEVICE inline float input_scale(InputFormat format, float largest, float static_scale) {
  if (format == InputFormat::fp8_static) return static_scale;
  if (format == InputFormat::nvfp4) {
    return E4M3::decode(E4M3::encode(unscaled(largest, E2M1::kLargest * static_scale))) * static_scale;
  }
  const float scale = largest / (format == InputFormat::mxfp4 ? E2M1::kLargest : E4M3::kLargest);
  if (format == InputFormat::fp8_token || format == InputFormat::fp8_block) return scale;
  return E8M0::decode(E8M0::encode_up(scale));
}

}  // namespace moekit
