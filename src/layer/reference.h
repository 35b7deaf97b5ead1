#pragma once

#include <span>
#include <vector>

#include "moekit/reference.h"

// The reference's arithmetic, on host memory. Matrices of doubles are row-major.
namespace moekit::reference {

// The nearest value that `type` holds.
double rounded(double value, DType type);

// The elements of a tensor of rank 1 or 2, of any type.
std::vector<double> values_of(const TensorView& tensor);

// inputs·weightᵀ + bias, for a plain projection whose tensors hold one expert.
std::vector<double> project(const Projection& projection, std::span<const double> inputs);

struct ExpertOutputs {
  std::vector<double> rows;
  // For each row, as `expert_rows` gives it.
  std::vector<double> slack;
};

// One expert's output for each row of `inputs`, rounded where the kernels round. `expert` holds it alone.
// `factors` has an entry for each row, which multiplies its sums in GEMM 1.
ExpertOutputs apply_expert(const LayerSpec& spec, const ExpertWeights& expert, std::span<const double> inputs,
                           std::span<const double> factors);

}  // namespace moekit::reference
