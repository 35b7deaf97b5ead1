#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cpu/target.h"
#include "moekit/format.h"
#include "moekit/weights.h"

namespace moekit::test {

struct QuantizedCase {
  Format format = Format::mxfp4;
  int tokens = 1;
  int outputs = 1;
  int inputs = 1;
  // By default the format's usual one.
  std::optional<ScaleGrid> grid{};
  bool transposed_codes = false;
  bool transposed_scales = false;
  // Runs the kernels of cpu/integer in place of those that multiply in fp32.
  bool integer = false;
  // Inputs are small integers times this power of two.
  float input_unit = 1;
};

std::vector<Format> quantized_formats();

// The targets whose integer kernels this processor can run.
std::vector<cpu::Target> integer_targets_here();

// As fault_in_product, with codes, scales and zero points whose sums are exact in any order.
std::string fault_in_quantized_product(const QuantizedCase& setup);

}  // namespace moekit::test
