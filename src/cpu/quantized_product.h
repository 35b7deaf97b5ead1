#pragma once

#include <cstdint>

#include "cpu/product.h"
#include "moekit/format.h"
#include "moekit/weights.h"

namespace moekit::cpu {

// Some outputs of one expert's quantised matrix, which is in Packing::plain.
struct QuantizedMatrix {
  Format format;
  const Projection& projection;
  std::int64_t expert;
  std::int64_t first_output;
  int outputs;
  std::int64_t inputs;
};

// As for plain weights. The order of each sum depends only on the target, the format and the number of
// inputs.
void multiply(Target target, const QuantizedMatrix& weights, const TokenRows& tokens, float* sums);

}  // namespace moekit::cpu
