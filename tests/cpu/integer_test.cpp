#ifdef __x86_64__

#include <gmock/gmock.h>

#include <cmath>
#include <memory>

#include "cpu/exact_quantized_product.h"
#include "cpu/integer/product.h"
#include "layer/noise.h"
#include "layer/projection.h"
#include "layer/reference_codes.h"
#include "layer/scalar.h"
#include "support/faults.h"

namespace moekit::test {
namespace {

constexpr Format kFormats[] = {Format::mxfp4, Format::nvfp4, Format::int4};

class CpuIntegers : public testing::TestWithParam<cpu::Target> {
 protected:
  void SetUp() override {
    if (const auto reason = cpu::integer::why_unavailable(GetParam())) GTEST_SKIP() << *reason;
  }
};

INSTANTIATE_TEST_SUITE_P(X86, CpuIntegers, testing::Values(cpu::Target::avx512, cpu::Target::avx2),
                         [](const auto& target) { return std::string(name_of(target.param)); });

// The bits of bf16 values with any sign and mantissa, and one of `count` biased exponents from `lowest` up.
std::vector<std::uint16_t> draw_inputs(int size, int lowest, int count) {
  std::vector<std::uint16_t> inputs(size);
  for (int index = 0; index < size; ++index) {
    const std::uint64_t bits = noise::bits(count, index);
    inputs[index] = (bits & 0x807F) | (lowest + (bits >> 16) % count) << 7;
  }
  return inputs;
}

enum class Fill : std::uint8_t {
  random,
  // Zero but for one weight, which each row has in another place.
  sparse,
  one_code_a_row,
};

// Row r has the scale of the byte r, where a byte holds one.
class Weights {
 public:
  static constexpr int kRows = 256;

  Weights(Format format, int inputs, Fill fill)
      : codes_(kRows * inputs / 2, format == Format::int4 ? 0x88 : 0), format_(format), inputs_(inputs) {
    for (int index = 0; index < kRows * inputs; ++index) {
      if (fill == Fill::sparse && index % inputs != index / inputs % inputs) continue;
      const std::uint64_t code = fill == Fill::one_code_a_row ? index / inputs : noise::bits(1, index);
      codes_[index / 2] ^= code % 16 << index % 2 * 4;
    }
    // Larger E8M0 scales than these make weights that fp32 cannot hold.
    for (int row = 0; row < kRows; ++row) bytes_[row] = format == Format::mxfp4 && row > 252 ? 255 : row;
    const bool by_byte = format != Format::int4;
    projection_ = {.weight = {codes_.data(), DType::uint8, {1, kRows, inputs / 2}},
                   .scales = {by_byte ? static_cast<const void*>(bytes_.data()) : &kScale,
                              by_byte ? usual_scale_type(format) : DType::fp32,
                              {1, kRows, inputs / 16},
                              {0, by_byte ? 1 : 0, 0}},
                   .grid = usual_grid(format)};
    if (format == Format::nvfp4) projection_.global_scales = {&kOne, DType::fp32, {1}};
  }

  [[nodiscard]] std::unique_ptr<cpu::Sums> times(cpu::Target target, const std::uint16_t* inputs,
                                                 int count) const {
    cpu::TokenRows tokens{.dtype = DType::bf16, .count = count};
    for (int token = 0; token < count; ++token) tokens.rows[token] = inputs + token * inputs_;
    auto sums = std::make_unique<cpu::Sums>();
    std::make_unique<cpu::integer::Multiplier>(target)->multiply({format_, projection_, 0, 0, kRows, inputs_},
                                                                 tokens, sums->row(0));
    return sums;
  }

  [[nodiscard]] std::vector<double> row(int index) const {
    std::vector<double> values(inputs_);
    reference::decode_row(format_, projection_, index, values);
    return values;
  }

 private:
  static constexpr float kScale = 0.75;
  static constexpr float kOne = 1;

  std::vector<std::uint8_t> codes_;
  std::array<std::uint8_t, kRows> bytes_{};
  Projection projection_;
  Format format_;
  int inputs_;
};

bool same(float left, float right) { return std::isnan(left) ? std::isnan(right) : left == right; }

TEST(IntegerProducts, ExactSumsOverSeveralSpansAndGrids) {
  if (integer_targets_here().empty()) GTEST_SKIP() << "this processor runs no integer kernel";
  for (const int tokens : {1, 13, cpu::kMaxProductTokens}) {
    for (const Format format : kFormats) {
      EXPECT_EQ(fault_in_quantized_product({format, tokens, 35, 4160, {}, false, tokens == 13, true}), "");
    }
    for (const ScaleGrid& grid : {ScaleGrid{1, 32}, {1, 96, 0, 64}, {1, ScaleGrid::kWhole}}) {
      EXPECT_EQ(fault_in_quantized_product({Format::int4, tokens, 16, 1600, grid, false, false, true}), "");
    }
  }
}

TEST_P(CpuIntegers, NoInputIsRoundedHoweverLargeItsNeighbours) {
  constexpr int kInputs = 128;
  constexpr int kTokens = cpu::kMaxProductTokens;
  for (const Format format : kFormats) {
    const Weights weights(format, kInputs, Fill::sparse);
    for (const auto& [lowest, count] : {std::pair{120, 15}, {110, 26}, {8, 40}, {180, 30}, {8, 240}}) {
      const std::vector<std::uint16_t> x = draw_inputs(kTokens * kInputs, lowest, count);
      const auto sums = weights.times(GetParam(), x.data(), kTokens);
      for (int row = 0; row < Weights::kRows; ++row) {
        const double weight = weights.row(row)[row % kInputs];
        for (int token = 0; token < kTokens; ++token) {
          const float input = load_float(x.data(), DType::bf16, token * kInputs + row % kInputs);
          ASSERT_PRED2(same, sums->row(token)[row], static_cast<float>(weight * input))
              << name_of(format) << ": " << weight << " times " << input;
        }
      }
    }
  }
}

TEST_P(CpuIntegers, InfinityAndNanReachOnlyTheirOwnToken) {
  constexpr int kInputs = 64;
  const Weights weights(Format::int4, kInputs, Fill::random);
  for (const std::uint16_t bad : {0x7F80, 0xFF80, 0x7FC0}) {
    std::vector<std::uint16_t> x = draw_inputs(2 * kInputs, 120, 8);
    x[37] = bad;
    const auto sums = weights.times(GetParam(), x.data(), 2);
    for (int row = 0; row < Weights::kRows; ++row) {
      ASSERT_PRED2(same, sums->row(0)[row], weights.row(row)[37] * load_float(&bad, DType::bf16, 0));
      ASSERT_TRUE(std::isfinite(sums->row(1)[row]));
    }
  }
}

// One token is split in a single span, and many in several.
TEST_P(CpuIntegers, ATokensSumsDoNotDependOnTheOthers) {
  constexpr int kInputs = 2112;
  const std::vector<std::uint16_t> x = draw_inputs(cpu::kMaxProductTokens * kInputs, 112, 17);
  for (const Format format : kFormats) {
    const Weights weights(format, kInputs, Fill::random);
    const auto together = weights.times(GetParam(), x.data(), cpu::kMaxProductTokens);
    for (const int token : {0, cpu::kMaxProductTokens - 1}) {
      const auto alone = weights.times(GetParam(), &x[std::size_t{kInputs} * token], 1);
      EXPECT_TRUE(std::equal(alone->row(0), alone->row(0) + Weights::kRows, together->row(token), same));
    }
  }
}

TEST_P(CpuIntegers, WholeLayersAgreeWithTheReference) {
  const std::string tactic = GetParam() == cpu::Target::avx512 ? "cpu.avx512_vnni" : "cpu.avx2_int8";
  LayerCase setup{.layer = {.experts = 5, .top_k = 2, .hidden = 1088, .inter = 576}, .biases = Biases::both};
  for (const Format format : kFormats) {
    for (const int tokens : {1, 9, 150}) {
      setup.tokens = tokens;
      setup.layout = kStoredLayouts[tokens == 9 ? 2 : 0];
      setup.quantized.zero_points = format == Format::int4 && tokens != 1;
      if (format == Format::int4) {
        setup.quantized.scale_type = tokens == 1 ? DType::fp16 : tokens == 9 ? DType::bf16 : DType::fp32;
      }
      LayerData data = LayerData::drawn(setup.in({format, InputFormat::plain}));
      // VNNI must be chosen unasked, whatever the layout and the tokens.
      const Plan plan(data.spec(), data.device,
                      {.max_tokens = tokens, .tactic = GetParam() == cpu::Target::avx512 ? "" : tactic});
      EXPECT_THAT(plan.tactic_for(data.weights(), data.batch()),
                  testing::AllOf(testing::StartsWith(tactic), testing::EndsWith(" as int8)")));
      EXPECT_EQ(fault_in_runs(plan, data, expected_of(data, 9)), "") << data.setup.describe();
    }
  }
}

TEST_P(CpuIntegers, AreChosenWhereTheyAreFaster) {
  if (GetParam() != cpu::best_target()) GTEST_SKIP() << "this processor has wider vectors";
  const auto is_chosen = [](Format format, int tokens, PlanOptions options = {}) {
    const LayerCase setup{.layer = {.experts = 8, .top_k = 2, .hidden = 64, .inter = 64}, .tokens = tokens};
    LayerData data = LayerData::drawn(setup.in({format, InputFormat::plain}));
    options.max_tokens = tokens;
    const Plan plan(data.spec(), data.device, options);
    return plan.tactic_for(data.weights(), data.batch()).ends_with(" as int8)");
  };
  const bool always = GetParam() == cpu::Target::avx512;
  for (const Format format : kFormats) {
    const int most_tokens = format == Format::int4 ? 24 : 8;
    EXPECT_TRUE(is_chosen(format, 1));
    EXPECT_TRUE(is_chosen(format, most_tokens));
    EXPECT_EQ(is_chosen(format, most_tokens + 1), always);
    // A shard gets only its part of the rows.
    EXPECT_TRUE(is_chosen(format, 4 * most_tokens, {.total_experts = 32}));
    EXPECT_EQ(is_chosen(format, 1, {.batch_invariant = true}), always);
    EXPECT_EQ(is_chosen(format, 300, {.batch_invariant = true}), always);
  }
}

// A block's sums are kept in 16 or 32 bits, which the largest levels and digits must not overflow.
TEST_P(CpuIntegers, TheLargestProductsDoNotOverflow) {
  constexpr int kInputs = 64;
  for (const Format format : kFormats) {
    const Weights weights(format, kInputs, Fill::one_code_a_row);
    // Every mantissa and sign, in each place of the digits below a step's largest input.
    for (int bits = 0; bits < 256 * 16; ++bits) {
      std::vector<std::uint16_t> x(kInputs, (bits & 0x80) << 8 | (127 - bits / 256) << 7 | (bits & 0x7F));
      x[0] = 0x3F80;
      const double sum = 1 + (kInputs - 1) * double{load_float(&x[1], DType::bf16, 0)};
      const auto sums = weights.times(GetParam(), x.data(), 1);
      for (int row = 96; row < 112; ++row) {
        const double weight = weights.row(row)[0];
        ASSERT_NEAR(sums->row(0)[row], weight * sum, std::abs(weight) * kInputs * 1e-6)
            << name_of(format) << ", row " << row << ", inputs of " << load_float(&x[1], DType::bf16, 0);
      }
    }
  }
}

TEST(CpuIntegerRefusals, NameWhatItCannotTake) {
  const auto reason = [](const LayerCase& setup, const Scheme& scheme, DType type = DType::bf16) {
    return std::string(cpu::integer::refusal(LayerSpec(setup.in(scheme, type).layer)).value_or(""));
  };
  LayerCase setup{.layer = {.experts = 1, .top_k = 1, .hidden = 128, .inter = 64}};
  constexpr Scheme kInt4{Format::int4, InputFormat::plain};
  EXPECT_EQ(reason(setup, kInt4), "");
  EXPECT_THAT(reason(setup, {Format::int8, InputFormat::plain}), testing::HasSubstr("4-bit"));
  EXPECT_THAT(reason(setup, kInt4, DType::fp16), testing::HasSubstr("bf16"));
  EXPECT_THAT(reason(setup, {Format::mxfp4, InputFormat::mxfp8}), testing::HasSubstr("quantises"));
  setup.layer.inter = 96;
  EXPECT_THAT(reason(setup, kInt4), testing::HasSubstr("multiples of 64"));
  EXPECT_TRUE(cpu::integer::refusal({.down = {.grid = {1, 128, 0, 48}}}, Format::int4));
  EXPECT_FALSE(cpu::integer::refusal({.down = {.grid = {1, 128, 0, 96}}}, Format::int4));
}

}  // namespace
}  // namespace moekit::test

#endif
