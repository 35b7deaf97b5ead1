#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <sstream>

#include "cpu/exact_product.h"
#include "cpu/exact_quantized_product.h"
#include "cpu/integer/product.h"

namespace moekit::test {
namespace {

int up_to(int highest) { return *rc::gen::inRange(1, highest + 1); }

template <typename Property>
void expect_to_hold(const Property& property) {
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{},
                                                rc::detail::TestParams{.seed = 1, .maxSuccess = 200});
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.template is<rc::detail::SuccessResult>()) << message.str();
}

TEST(ProductProperty, AnyShapeGivesExactSums) {
  expect_to_hold([] {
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
  });
}

TEST(ProductProperty, AnyQuantisedShapeAndGridGivesExactSums) {
  expect_to_hold([] {
    const bool deep = *rc::gen::arbitrary<bool>();
    QuantizedCase setup{
        .format = *rc::gen::elementOf(quantized_formats()),
        .tokens = up_to(*rc::gen::element(cpu::kTileTokens, cpu::kMaxProductTokens)),
        .outputs = up_to(deep ? 50 : 300),
        .inputs = *rc::gen::arbitrary<bool>() ? up_to(deep ? 4000 : 200) : 32 * up_to(deep ? 125 : 6),
        .transposed_codes = up_to(5) == 5,
        .transposed_scales = *rc::gen::arbitrary<bool>()};
    if (setup.format == Format::fp8 || setup.format == Format::int8 || setup.format == Format::int4) {
      ScaleGrid& grid = setup.grid.emplace();
      grid.rows = setup.format == Format::fp8 ? up_to(40) : 1;
      grid.row_offset = up_to(grid.rows) - 1;
      const int unit = *rc::gen::element(1, 32);
      grid.columns = unit * up_to(unit == 1 ? 70 : 5);
      grid.column_offset = unit * (up_to(grid.columns / unit) - 1);
    }
    RC_ASSERT(fault_in_quantized_product(setup) == "");
  });
}

TEST(ProductProperty, AnyShapeThatTheIntegerKernelsTakeGivesExactSums) {
  if (integer_targets_here().empty()) GTEST_SKIP() << "this processor runs no integer kernel";
  expect_to_hold([] {
    QuantizedCase setup{.format = *rc::gen::element(Format::mxfp4, Format::nvfp4, Format::int4),
                        .tokens = up_to(*rc::gen::element(2, cpu::kMaxProductTokens)),
                        .outputs = cpu::integer::kRows + up_to(40),
                        .inputs = cpu::integer::kStep * up_to(*rc::gen::element(4, 70)),
                        .transposed_scales = *rc::gen::arbitrary<bool>(),
                        .integer = true,
                        // Huge inputs are all left over.
                        .input_unit = *rc::gen::element(1.0F, 0x1p80F)};
    if (setup.format == Format::int4) {
      const int blocks = up_to(5);
      setup.grid = ScaleGrid{1, 32 * blocks, 0, 32 * (up_to(blocks) - 1)};
    }
    RC_ASSERT(fault_in_quantized_product(setup) == "");
  });
}

}  // namespace
}  // namespace moekit::test
