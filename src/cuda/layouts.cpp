#include "cuda/layouts.h"

#include <fmt/core.h>

namespace moekit::cuda {
namespace {

// The limit of a TMA descriptor.
constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;

bool is_aligned(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % kVectorBytes == 0; }

bool has_aligned_stride(const TensorView& tensor, int dim) {
  const std::int64_t bytes = tensor.strides.at(dim) * size_of(tensor.dtype);
  return tensor.shape.at(dim) == 1 || (bytes > 0 && bytes < kStrideLimit && bytes % kVectorBytes == 0);
}

// Whether the matrices are made of aligned runs along `dim`, whose elements lie `step` apart.
bool runs_along(const TensorView& weight, int dim, int step) {
  return is_aligned(weight.data) && weight.strides.at(dim) == step &&
         weight.shape.at(dim) * size_of(weight.dtype) % kVectorBytes == 0 && has_aligned_stride(weight, 0) &&
         has_aligned_stride(weight, 3 - dim);
}

WeightLayout layout_of(const Projection& projection) {
  const TensorView& weight = projection.weight;
  if (projection.packing == Packing::cuda) {
    return is_aligned(weight.data) && has_aligned_stride(weight, 0) ? WeightLayout::records
                                                                    : WeightLayout::irregular;
  }
  // Plain 4-bit weights are bytes too.
  if (weight.dtype == DType::uint8) return WeightLayout::irregular;
  if (runs_along(weight, 2, 1)) return WeightLayout::rows;
  return size_of(weight.dtype) == 2 && runs_along(weight, 1, 1) ? WeightLayout::columns
                                                                : WeightLayout::irregular;
}

// Kernels walk the scales of gate and up in step, 32 inputs at a time, with 32-bit offsets.
Refusal scale_refusal(const Projection& projection, const Projection& partner) {
  const TensorView& scales = projection.scales;
  const ScaleGrid& grid = projection.grid;
  if (!scales.given()) return std::nullopt;
  if (grid.columns % 32 != 0 || grid.column_offset % 32 != 0) {
    return "blocks of scales must start at multiples of 32 inputs";
  }
  if (grid.columns != partner.grid.columns || grid.column_offset != partner.grid.column_offset ||
      scales.dtype != partner.scales.dtype || projection.zero_points.given() != partner.zero_points.given()) {
    return "gate and up must have the same kind of scales";
  }
  if (scales.shape[1] * scales.strides[1] + scales.shape[2] * scales.strides[2] > INT32_MAX) {
    return "an expert's scales must lie within 2^31 elements";
  }
  for (int dim = 0; dim < projection.zero_points.rank; ++dim) {
    if (scales.shape.at(dim) > 1 && projection.zero_points.strides.at(dim) != scales.strides.at(dim)) {
      return "zero points must have the strides of their scales";
    }
  }
  return std::nullopt;
}

Refusal layout_refusal(Format format) {
  if (is_four_bit(format)) return "4-bit weights must be packed for CUDA, and aligned to 16 bytes";
  if (is_quantized(format)) return "8-bit weights must have contiguous rows, aligned to 16 bytes";
  return "each weight must be contiguous along one dimension, gate and up along the same, and aligned to 16 "
         "bytes";
}

}  // namespace

bool has_aligned_rows(const TensorView& matrix) {
  const int size = size_of(matrix.dtype);
  return is_aligned(matrix.data) && matrix.shape[1] * size % kVectorBytes == 0 &&
         (matrix.shape[0] <= 1 || matrix.strides[0] * size % kVectorBytes == 0);
}

WeightLayout layout_of(const Projection& gate, const Projection& up) {
  if (!gate.weight.given()) return layout_of(up);
  if (size_of(up.weight.dtype) == 2 && runs_along(gate.weight, 1, 2) &&
      up.weight.strides == gate.weight.strides &&
      up.weight.data == static_cast<const std::byte*>(gate.weight.data) + 2) {
    return WeightLayout::paired_columns;
  }
  return layout_of(gate) == layout_of(up) ? layout_of(up) : WeightLayout::irregular;
}

std::optional<std::string> tensor_core_refusal(const LayerSpec& spec) {
  if (spec.io_type() == DType::fp32) return "tensor cores would round fp32 inputs";
  const int multiple = is_quantized(spec->format) && !is_four_bit(spec->format) ? 16 : 8;
  if (spec->hidden % multiple != 0 || spec->inter % multiple != 0) {
    return fmt::format("hidden and inter must be multiples of {}, got {} and {}", multiple, spec->hidden,
                       spec->inter);
  }
  return std::nullopt;
}

Refusal tensor_core_refusal(const LayerSpec& spec, const ExpertWeights& weights, const Batch& batch) {
  if (!has_aligned_rows(batch.x)) return "the rows of x must be aligned to 16 bytes";
  if (batch.tokens() > 1 && batch.x.strides[0] * size_of(batch.x.dtype) > UINT32_MAX) {
    return "the rows of x must lie less than 4 GiB apart";
  }
  if (layout_of(weights.gate, weights.up) == WeightLayout::irregular ||
      layout_of(weights.down) == WeightLayout::irregular) {
    return layout_refusal(spec->format);
  }
  if (!is_quantized(spec->format)) return std::nullopt;
  if (const Refusal reason = scale_refusal(weights.gate, weights.up)) return reason;
  if (const Refusal reason = scale_refusal(weights.up, weights.up)) return reason;
  return scale_refusal(weights.down, weights.down);
}

}  // namespace moekit::cuda
