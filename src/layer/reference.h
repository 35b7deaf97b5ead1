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

// inputs·weightᵀ + bias, for a projection whose tensors hold one expert.
std::vector<double> project(const Projection& projection, std::span<const double> inputs);

// One expert's output for each row of `inputs`, rounded where the kernels round. `expert` holds it alone.
std::vector<double> apply_expert(const LayerSpec& spec, const ExpertWeights& expert,
                                 std::span<const double> inputs);

}  // namespace moekit::reference
