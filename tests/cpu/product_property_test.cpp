#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <sstream>

#include "cpu/exact_product.h"

namespace moekit::test {
namespace {

int up_to(int highest) { return *rc::gen::inRange(1, highest + 1); }

TEST(ProductProperty, AnyShapeGivesExactSums) {
  const auto property = [] {
    const auto types = rc::gen::element(DType::fp32, DType::fp16, DType::bf16);
    const bool deep = *rc::gen::arbitrary<bool>();
    const ProductCase setup{.weight_type = *types,
                            .token_type = *types,
                            .layout = *rc::gen::element(cpu::Layout::inputs_adjacent,
                                                        cpu::Layout::outputs_adjacent, cpu::Layout::strided),
                            .tokens = up_to(cpu::kMaxProductTokens),
                            .outputs = up_to(deep ? 80 : cpu::kMaxProductOutputs),
                            .inputs = up_to(deep ? 4000 : 200)};
    RC_ASSERT(fault_in_product(setup) == "");
  };
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{},
                                                rc::detail::TestParams{.seed = 1, .maxSuccess = 200});
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

}  // namespace
}  // namespace moekit::test
