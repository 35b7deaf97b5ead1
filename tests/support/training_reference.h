#pragma once

#include <vector>

#include "support/training_data.h"

// The scalar twin of layer/training_backend.h, with fp64 sums. It shares no arithmetic with any kernel.
namespace moekit::test {

// Each part's elements in row-major order, or none if the case lacks it.
using Values = PerPart<std::vector<double>>;

// A GPU also rounds g, and the first adapter's term of GEMM 1.
enum class Rounding : std::uint8_t { as_kernels, as_gpu_kernels, none };

struct Passes {
  std::vector<double> y;
  Values gradients;
  // For each token, as reference::expert_rows gives it.
  std::vector<double> y_slack;
};

// Quantised weights give the values that they stand for. `data` is on the host, here and below.
Values values_of(const TrainingData& data);

// Both passes, with `values` in place of the data's own.
Passes reference_passes(const TrainingData& data, const Values& values,
                        Rounding rounding = Rounding::as_kernels);

}  // namespace moekit::test
