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

WeightLayout layout_of(const TensorView& weight) {
  if (runs_along(weight, 2, 1)) return WeightLayout::rows;
  return runs_along(weight, 1, 1) ? WeightLayout::columns : WeightLayout::irregular;
}

}  // namespace

bool has_aligned_rows(const TensorView& matrix) {
  const int size = size_of(matrix.dtype);
  return is_aligned(matrix.data) && matrix.shape[1] * size % kVectorBytes == 0 &&
         (matrix.shape[0] <= 1 || matrix.strides[0] * size % kVectorBytes == 0);
}

WeightLayout layout_of(const TensorView& gate, const TensorView& up) {
  if (!gate.given()) return layout_of(up);
  if (runs_along(gate, 1, 2) && up.strides == gate.strides &&
      up.data == static_cast<const std::byte*>(gate.data) + size_of(gate.dtype)) {
    return WeightLayout::paired_columns;
  }
  return layout_of(gate) == layout_of(up) ? layout_of(up) : WeightLayout::irregular;
}

std::optional<std::string> tensor_core_refusal(const LayerSpec& spec) {
  if (spec.io_type() == DType::fp32) return "tensor cores would round fp32 inputs";
  if (spec->hidden % 8 != 0 || spec->inter % 8 != 0) {
    return fmt::format("hidden and inter must be multiples of 8, got {} and {}", spec->hidden, spec->inter);
  }
  return std::nullopt;
}

Refusal tensor_core_refusal(const ExpertWeights& weights, const Batch& batch) {
  if (!has_aligned_rows(batch.x)) return "the rows of x must be aligned to 16 bytes";
  if (batch.tokens() > 1 && batch.x.strides[0] * size_of(batch.x.dtype) > UINT32_MAX) {
    return "the rows of x must lie less than 4 GiB apart";
  }
  if (layout_of(weights.gate.weight, weights.up.weight) == WeightLayout::irregular) {
    return "the gate and up weights must both be contiguous along one dimension, and aligned to 16 bytes";
  }
  if (layout_of(weights.down.weight) == WeightLayout::irregular) {
    return "the down weight must be contiguous along one dimension, and aligned to 16 bytes";
  }
  return std::nullopt;
}

}  // namespace moekit::cuda
