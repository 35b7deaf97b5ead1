#pragma once

#include <vector>

#include "support/training_data.h"

// The scalar twin of layer/training_backend.h, with fp64 sums. It shares no arithmetic with any kernel.
namespace moekit::test {

// Each part's elements in row-major order, or none if the case lacks it.
using Values = PerPart<std::vector<double>>;

// Each rounds where the one before it does, and in one more place.
enum class Rounding : std::uint8_t {
  none,
  as_kernels,
  // g, as every GPU kernel does.
  g,
  // The first adapter's term of GEMM 1, if that is made apart.
  forward_term,
  // dy·W2, if the second adapter's term joins it later.
  backward_sum,
};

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
