#pragma once

#include <cuda_fp8.h>

#include "cuda/element.cuh"
#include "cuda/gemm.h"
#include "cuda/packed_layout.h"

// Decodes single weights of any format and layout, for the general kernel.
namespace moekit::cuda::simt {

__device__ inline float e4m3_value(unsigned code) {
  return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
}

__device__ inline float e2m1_value(unsigned code) {
  return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F;
}

__device__ inline float e8m0_value(unsigned code) {
  if (code == 0xFF) return NAN;
  return code == 0 ? 0x1p-127F : __uint_as_float(code << 23);
}

__device__ inline float scale_value(const void* scales, DType type, std::int64_t index) {
  if (is_float(type)) return load_float(scales, type, index);
  const unsigned code = static_cast<const std::uint8_t*>(scales)[index];
  return type == DType::e8m0 ? e8m0_value(code) : e4m3_value(code);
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

  unsigned code = 0;
  if (matrices.packed) {
    const PackedPlace place(format, gemm.depth, output, input);
    const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(matrix + place.word_offset);
#pragma unroll
    for (int bit = 0; bit < 4; ++bit)
      code |= (word >> packed_bit(format, place.pair, place.half, bit) & 1) << bit;
    if (format == Format::mxfp4)
      scale = e8m0_value(max(matrix[place.scale_offset] - kMxfp4ExponentOffset, 0));
    if (format == Format::nvfp4)
      scale *= __uint_as_float((matrix[place.scale_offset] + (127 - kNvfp4Bias) * 8) << 20);
  } else if (is_four_bit(format)) {
    code = matrix[output * matrices.output_stride + input / 2 * matrices.input_stride] >> input % 2 * 4 & 0xF;
  } else {
    code = matrix[output * matrices.output_stride + input * matrices.input_stride];
  }

  if (format == Format::int8) return static_cast<std::int8_t>(code) * scale;
  if (format != Format::int4) return (is_four_bit(format) ? e2m1_value(code) : e4m3_value(code)) * scale;
  const auto* zero_points = static_cast<const std::uint8_t*>(matrices.zero_points.data);
  const int zero =
      zero_points == nullptr ? 8 : zero_points[matrices.zero_points.index(expert, scale_row, scale_column)];
  return (static_cast<int>(code) - zero) * scale;
}

template <bool kQuantized>
__device__ float weight_at(const Gemm& gemm, const Matrices& matrices, int expert, int output, int input) {
  if constexpr (kQuantized) return quantized_weight_at(gemm, matrices, expert, output, input);
  return load_float(
      matrices.weight, matrices.weight_type,
      expert * matrices.expert_stride + output * matrices.output_stride + input * matrices.input_stride);
}

}  // namespace moekit::cuda::simt
