#include <gtest/gtest.h>

#include "cpu/exact_product.h"

namespace moekit::test {
namespace {

using cpu::Layout;

constexpr DType kTypes[] = {DType::fp32, DType::fp16, DType::bf16};

TEST(CpuProduct, EveryTileHeightInEveryTypeAndLayout) {
  for (const DType type : kTypes) {
    for (const Layout layout : {Layout::inputs_adjacent, Layout::outputs_adjacent, Layout::strided}) {
      for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 13, cpu::kMaxProductTokens}) {
        EXPECT_EQ(fault_in_product({type, type, layout, tokens, 67, 70}), "");
      }
    }
  }
}

TEST(CpuProduct, TokensOfAnotherTypeThanTheWeights) {
  for (const DType weight_type : kTypes) {
    for (const DType token_type : kTypes) {
      for (const Layout layout : {Layout::inputs_adjacent, Layout::outputs_adjacent}) {
        EXPECT_EQ(fault_in_product({weight_type, token_type, layout, 3, 64, 96}), "");
      }
    }
  }
}

TEST(CpuProduct, SeveralBlocksInEachDimension) {
  for (const int tokens : {2, 13}) {
    EXPECT_EQ(fault_in_product({.tokens = tokens, .outputs = 66, .inputs = 3905}), "");
    EXPECT_EQ(fault_in_product({.layout = Layout::outputs_adjacent,
                                .tokens = tokens,
                                .outputs = cpu::kMaxProductOutputs,
                                .inputs = 133}),
              "");
  }
}

}  // namespace
}  // namespace moekit::test
