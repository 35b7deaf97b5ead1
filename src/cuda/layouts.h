#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "layer/backend.h"

// Which tensors the tensor-core kernels can read, 16 bytes at a time.
namespace moekit::cuda {

inline constexpr int kVectorBytes = 16;

enum class WeightLayout : std::uint8_t {
  // The weights of one output are adjacent.
  rows,
  // Those of one input are adjacent: stored as [experts, in, out].
  columns,
  // As `columns`, with the gate's and the up projection's outputs alternating.
  paired_columns,
  // 4-bit weights in Packing::cuda.
  records,
  irregular,
};

// For a matrix whose rows' elements are adjacent.
bool has_aligned_rows(const TensorView& matrix);

// The layout that the weights of one GEMM share. `gate` need not be given.
WeightLayout layout_of(const Projection& gate, const Projection& up);

std::optional<std::string> tensor_core_refusal(const LayerSpec& spec);
Refusal tensor_core_refusal(const LayerSpec& spec, const ExpertWeights& weights, const Batch& batch);

}  // namespace moekit::cuda
