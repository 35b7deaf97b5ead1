#pragma once

#include "cuda/element.cuh"
#include "cuda/gemm.h"
#include "cuda/packed_layout.h"
#include "layer/codecs.h"

// Decodes single weights of any format and layout, for the general kernel.
namespace moekit::cuda::simt {

__device__ inline float scale_value(const void* scales, DType type, std::int64_t index) {
  if (is_float(type)) return load_float(scales, type, index);
  const std::uint8_t code = static_cast<const std::uint8_t*>(scales)[index];
  return type == DType::e8m0 ? E8M0::decode(code) : E4M3::decode(code);
}

// Without zero point and scale.
__device__ inline float code_value(Format format, std::uint8_t code) {
  if (format == Format::int8) return Int8::decode(code);
  if (format == Format::int4) return Int4::decode(code, 0);
  return is_four_bit(format) ? E2M1::decode(code) : E4M3::decode(code);
}

// What all matrices of a product share.
struct Coding {
  Format format;
  int depth;
};

// A weight is (its code's value − zero)·scale.
struct Scaling {
  float zero;
  float scale;
};

__device__ inline Scaling scaling_at(Coding coding, const Matrices& matrices, int expert, int output,
                                     int input) {
  const Format format = coding.format;
  float scale = matrices.global_scale(expert);
  if (matrices.packed && format != Format::int4) {
    const auto* matrix = static_cast<const std::uint8_t*>(matrices.weight) + expert * matrices.expert_stride;
    const int byte = matrix[PackedPlace(format, coding.depth, output, input).scale_offset];
    if (format == Format::mxfp4) return {0, E8M0::decode(max(byte - kMxfp4ExponentOffset, 0))};
    return {0, scale * __uint_as_float((byte + (127 - kNvfp4Bias) * 8) << 20)};
  }
  const int row = (output + matrices.grid.row_offset) / matrices.grid.rows;
  const int column = (input + matrices.grid.column_offset) / matrices.grid.columns;
  if (matrices.scales.data != nullptr)
    scale *=
        scale_value(matrices.scales.data, matrices.scale_type, matrices.scales.index(expert, row, column));
  if (format != Format::int4) return {0, scale};
  const auto* zero_points = static_cast<const std::uint8_t*>(matrices.zero_points.data);
  const int zero =
      zero_points == nullptr ? Int4::kMiddle : zero_points[matrices.zero_points.index(expert, row, column)];
  return {static_cast<float>(zero), scale};
}

__device__ inline float quantized_weight_at(Coding coding, const Matrices& matrices, int expert, int output,
                                            int input) {
  const auto* matrix = static_cast<const std::uint8_t*>(matrices.weight) + expert * matrices.expert_stride;
  const Format format = coding.format;
  std::uint8_t code = 0;
  if (matrices.packed) {
    const PackedPlace place(format, coding.depth, output, input);
    const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(matrix + place.word_offset);
#pragma unroll
    for (int bit = 0; bit < 4; ++bit)
      code |= (word >> packed_bit(format, place.pair, place.half, bit) & 1) << bit;
  } else if (is_four_bit(format)) {
    code = matrix[output * matrices.output_stride + input / 2 * matrices.input_stride] >> input % 2 * 4 & 0xF;
  } else {
    code = matrix[output * matrices.output_stride + input * matrices.input_stride];
  }
  const Scaling scaling = scaling_at(coding, matrices, expert, output, input);
  return (code_value(format, code) - scaling.zero) * scaling.scale;
}

template <bool kQuantized>
__device__ float weight_at(Coding coding, const Matrices& matrices, int expert, int output, int input) {
  if constexpr (kQuantized) return quantized_weight_at(coding, matrices, expert, output, input);
  return load_float(
      matrices.weight, matrices.weight_type,
      expert * matrices.expert_stride + output * matrices.output_stride + input * matrices.input_stride);
}

}  // namespace moekit::cuda::simt
