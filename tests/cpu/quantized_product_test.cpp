#include "cpu/quantized_product.h"

#include <gtest/gtest.h>

#include <cmath>
#include <memory>

#include "cpu/exact_quantized_product.h"
#include "cpu/targets_here.h"
#include "layer/projection.h"
#include "layer/reference_codes.h"

namespace moekit::test {
namespace {

TEST(CpuQuantizedProduct, EveryTileHeightInEveryFormat) {
  for (const Format format : quantized_formats()) {
    for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 13, cpu::kMaxProductTokens}) {
      EXPECT_EQ(fault_in_quantized_product({format, tokens, 42, 160}), "");
    }
  }
}

TEST(CpuQuantizedProduct, RaggedEdgesAndOtherStrides) {
  for (const Format format : quantized_formats()) {
    for (const int inputs : {1, 16, 33, 64, 151}) {
      for (const int transposed : {0, 1, 2}) {
        EXPECT_EQ(fault_in_quantized_product({format, 2, 9, inputs, {}, transposed == 1, transposed == 2}),
                  "");
      }
    }
  }
}

TEST(CpuQuantizedProduct, SeveralSpansOfInputs) {
  for (const Format format : quantized_formats()) {
    for (const int tokens : {1, 17}) EXPECT_EQ(fault_in_quantized_product({format, tokens, 22, 3912}), "");
  }
}

TEST(CpuQuantizedProduct, GroupsThatCutAChunk) {
  for (const int tokens : {1, 7}) {
    for (const ScaleGrid& grid :
         {ScaleGrid{1, 1}, {1, 16}, {1, 24, 0, 5}, {1, 128, 0, 48}, {1, 128, 0, 96}}) {
      EXPECT_EQ(fault_in_quantized_product({Format::int4, tokens, 13, 1600, grid}), "");
    }
    EXPECT_EQ(fault_in_quantized_product({Format::fp8, tokens, 41, 900, ScaleGrid{6, 100, 5, 99}}), "");
  }
}

// Row r holds the byte r alone, and the one token that is 1 at `input` picks a weight from each row.
void expect_every_code(Format format, const TensorView& scale, int input) {
  constexpr int kRows = 256;
  constexpr int kInputs = 32;
  const std::int64_t columns = stored_columns(format, kInputs);
  std::vector<std::uint8_t> codes;
  for (int row = 0; row < kRows; ++row) codes.insert(codes.end(), columns, row);
  const float one = 1;
  Projection projection{.weight = {codes.data(), storage_type(format), {1, kRows, columns}},
                        .scales = {scale.data, scale.dtype, {1, kRows, 2}, {0, 0, 0}},
                        .grid = usual_grid(format)};
  if (format == Format::nvfp4) projection.global_scales = {&one, DType::fp32, {1}};
  std::array<float, kInputs> x{};
  x[input] = 1;
  const auto sums = std::make_unique<cpu::Sums>();
  std::array<double, kInputs> weights{};
  for (const cpu::Target target : targets_here()) {
    multiply(target, cpu::QuantizedMatrix{format, projection, 0, 0, kRows, kInputs},
             {.dtype = DType::fp32, .count = 1, .rows = {x.data()}}, sums->row(0));
    for (int row = 0; row < kRows; ++row) {
      reference::decode_row(format, projection, row, weights);
      const float sum = sums->row(0)[row];
      ASSERT_TRUE(std::isnan(weights[input]) ? std::isnan(sum) : sum == weights[input])
          << name_of(target) << ", " << name_of(format) << " byte " << row << " is " << sum << ", not "
          << weights[input];
    }
  }
}

TEST(CpuQuantizedProduct, EveryCodeIsExactAndNanStaysNan) {
  const float scale = 0.75;
  for (const Format format : {Format::fp8, Format::int8, Format::int4}) {
    for (const int input : {0, 31}) expect_every_code(format, {&scale, DType::fp32, {1}}, input);
  }
  for (const std::uint8_t byte : {0, 1, 127, 246, 255}) {
    for (const Format format : {Format::mxfp4, Format::mxfp8}) {
      expect_every_code(format, {&byte, DType::e8m0, {1}}, byte % 32);
    }
    expect_every_code(Format::nvfp4, {&byte, DType::fp8_e4m3, {1}}, byte % 32);
  }
}

}  // namespace
}  // namespace moekit::test
