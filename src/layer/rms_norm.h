#pragma once

#include "moekit/tensor.h"

namespace moekit {

// y = x/√(mean(x²) + epsilon) ⊙ weight·scale for each row, in fp32 and rounded once. Each tensor may be of
// any float type, and the elements of a row of x or y are adjacent.
struct RmsNorm {
  TensorView x{};         // [tokens, width]
  TensorView weight{};    // [width]
  MutableTensorView y{};  // [tokens, width]; may be x itself
  float epsilon = 0;
  float scale = 1;
};

}  // namespace moekit
