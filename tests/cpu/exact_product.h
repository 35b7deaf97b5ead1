#pragma once

#include <cstdint>
#include <string>

#include "cpu/product.h"

namespace moekit::test {

struct ProductCase {
  DType weight_type = DType::bf16;
  DType token_type = DType::bf16;
  cpu::Layout layout = cpu::Layout::inputs_adjacent;
  int tokens = 1;
  int outputs = 1;
  int inputs = 1;
};

// Multiplies small integers, whose sums are exact in any order, on every target here. The weights and the
// tokens end at a page that cannot be read. Says what is wrong, or returns an empty string.
std::string fault_in_product(const ProductCase& setup);

}  // namespace moekit::test
