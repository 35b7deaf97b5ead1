#pragma once

#include "moekit/tensor.h"

namespace moekit {

// y = x·weightᵀ + bias + addend, summed in fp32 and rounded once. Each tensor may be of any float type.
// In all but the weight and the bias, the elements of a row are adjacent.
struct LinearTensors {
  TensorView x{};         // [tokens, in]
  TensorView weight{};    // [out, in], with any strides
  TensorView bias{};      // [out]; optional
  TensorView addend{};    // [tokens, out]; optional, of y's type, and may be y itself
  MutableTensorView y{};  // [tokens, out]
  // Keeps the order of each sum the same for any number of tokens.
  bool batch_invariant = false;
};

}  // namespace moekit
