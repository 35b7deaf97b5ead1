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

__device__ inline float quantized_weight_at(const Gemm& gemm, const Matrices& matrices, int expert,
                                            int output, int input) {
  const auto* matrix = static_cast<const std::uint8_t*>(matrices.weight) + expert * matrices.expert_stride;
  const Format format = gemm.format;
  const int scale_row = (output + matrices.grid.row_offset) / matrices.grid.rows;
  const int scale_column = (input + matrices.grid.column_offset) / matrices.grid.columns;
  float scale = matrices.global_scale(expert);
  if (matrices.scales.data != nullptr) {
    scale *= scale_value(matrices.scales.data, matrices.scale_type,
                         matrices.scales.index(expert, scale_row, scale_column));
  }

  std::uint8_t code = 0;
  if (matrices.packed) {
    const PackedPlace place(format, gemm.depth, output, input);
    const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(matrix + place.word_offset);
#pragma unroll
    for (int bit = 0; bit < 4; ++bit)
      code |= (word >> packed_bit(format, place.pair, place.half, bit) & 1) << bit;
    if (format == Format::mxfp4)
      scale = E8M0::decode(max(matrix[place.scale_offset] - kMxfp4ExponentOffset, 0));
    if (format == Format::nvfp4)
      scale *= __uint_as_float((matrix[place.scale_offset] + (127 - kNvfp4Bias) * 8) << 20);
  } else if (is_four_bit(format)) {
    code = matrix[output * matrices.output_stride + input / 2 * matrices.input_stride] >> input % 2 * 4 & 0xF;
  } else {
    code = matrix[output * matrices.output_stride + input * matrices.input_stride];
  }

  if (format == Format::int8) return Int8::decode(code) * scale;
  if (format != Format::int4) return (is_four_bit(format) ? E2M1::decode(code) : E4M3::decode(code)) * scale;
  const auto* zero_points = static_cast<const std::uint8_t*>(matrices.zero_points.data);
  const int zero = zero_points == nullptr
                       ? Int4::kMiddle
                       : zero_points[matrices.zero_points.index(expert, scale_row, scale_column)];
  return Int4::decode(code, zero) * scale;
}

template <bool kQuantized>
__device__ float weight_at(const Gemm& gemm, const Matrices& matrices, int expert, int output, int input) {
  if constexpr (kQuantized) return quantized_weight_at(gemm, matrices, expert, output, input);
  return load_float(
      matrices.weight, matrices.weight_type,
      expert * matrices.expert_stride + output * matrices.output_stride + input * matrices.input_stride);
}

}  // namespace moekit::cuda::simt
