#include "support/conformance.h"
#include "support/gpu.h"

// Real models' shapes and the limits of size. The inputs are drawn on the GPU, and a sample of rows is
// checked.
namespace moekit::test {
namespace {

class Large : public ConformanceTest {
 protected:
  void SetUp() override {
    ConformanceTest::SetUp();
    if (IsSkipped()) return;
    if (gpu_info().memory_bytes < std::size_t{32} << 30)
      GTEST_SKIP() << "the large cases need 32 GiB of GPU memory";
  }

  void check_sample(const LayerCase& setup, int sample) {
    constexpr double kMostProductsForSimt = 5e10;
    const LayerFields& layer = setup.layer;
    const double products =
        3.0 * layer.hidden * layer.inter * layer.top_k * static_cast<double>(setup.tokens);
    leave_out(products > kMostProductsForSimt ? "simt." : "");
    LayerData data = LayerData::drawn(setup, device());
    const Expected expected = expected_of(data, sample);
    judge_tactics(data, [&](const Plan& plan) { return fault_in_runs(plan, data, expected); });
    EXPECT_EQ(fault_in_inputs(data, data), "") << setup.describe();
  }
};

TEST_P(Large, Mixtral) {
  for (const int tokens : {1, 64, 2048}) {
    check_sample({.layer = {.experts = 8, .top_k = 2, .hidden = 4096, .inter = 14336}, .tokens = tokens}, 6);
  }
}

TEST_P(Large, DeepSeekV3) {
  for (const int tokens : {2, 2048}) {
    check_sample({.layer = {.experts = 256, .top_k = 8, .hidden = 7168, .inter = 2048}, .tokens = tokens}, 4);
  }
}

TEST_P(Large, GptOss) {
  check_sample({.layer = {.experts = 32,
                          .top_k = 4,
                          .hidden = 2880,
                          .inter = 2880,
                          .activation = Activation::parse("clamped_swiglu:alpha=1.702,beta=1,limit=7")},
                .tokens = 1024,
                .layout = kStoredLayouts[3],
                .biases = Biases::both,
                .spread = kClampingSpread},
               8);
}

// Even the down projection, the smallest of the tensors, has 4.4·10⁹ elements.
TEST_P(Large, WeightsPast2To32Elements) {
  for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[1]}) {
    check_sample({.layer = {.experts = 136, .top_k = 2, .hidden = 31744, .inter = 1024},
                  .tokens = 19,
                  .layout = layout},
                 3);
  }
}

// GEMM 2 sums 14,336 products, which FP8 tensor cores cannot do in their own accumulators.
TEST_P(Large, MixtralInFp8) {
  LayerCase setup{.layer = {.experts = 8, .top_k = 2, .hidden = 4096, .inter = 14336}, .tokens = 1};
  check_sample(setup.in({Format::fp8, InputFormat::fp8_block}), 1);
  setup.tokens = 1024;
  check_sample(setup.in({Format::fp8, InputFormat::fp8_block}), 3);
  check_sample(setup.in({Format::fp8_tensor, InputFormat::fp8_static}), 3);
}

// The fused gate and up have 7.5·10⁹ codes.
TEST_P(Large, QuantisedDeepSeekV3) {
  LayerCase setup{.layer = {.experts = 256, .top_k = 8, .hidden = 7168, .inter = 2048}, .tokens = 2048};
  check_sample(setup.in({Format::fp8, InputFormat::fp8_block}), 2);
  setup.tokens = 2;
  check_sample(setup.in({Format::nvfp4, InputFormat::plain}), 2);
}

// Even packed, each tensor has more than 2^32 bytes.
TEST_P(Large, FourBitWeightsPast2To32Bytes) {
  check_sample({.layer = {.experts = 272, .top_k = 2, .hidden = 31744, .inter = 1024, .format = Format::int4},
                .tokens = 19,
                .layout = kSeparateLayout,
                .quantized = {.zero_points = true}},
               2);
}

TEST_P(Large, GptOssInMxfp4) {
  for (const int tokens : {1, 1024}) {
    check_sample({.layer = {.experts = 32,
                            .top_k = 4,
                            .hidden = 2880,
                            .inter = 2880,
                            .activation = Activation::parse("clamped_swiglu:alpha=1.702,beta=1,limit=7"),
                            .format = Format::mxfp4},
                  .tokens = tokens,
                  .layout = kStoredLayouts[2],
                  .biases = Biases::both,
                  .spread = kClampingSpread},
                 4);
  }
}

// x and y have more than 2^31 elements.
TEST_P(Large, TwoMillionTokens) {
  check_sample({.layer = {.experts = 8, .top_k = 2, .hidden = 1032, .inter = 64}, .tokens = 1 << 21}, 512);
}

// In one chunk, the experts' output rows have more than 2^31 elements.
TEST_P(Large, OffsetsPast2To31) {
  for (const Routes routes : {Routes::uniform, Routes::one_expert}) {
    check_sample({.layer = {.experts = 16, .top_k = 8, .hidden = 8192, .inter = 64},
                  .tokens = 33000,
                  .routes = routes,
                  .chunk_tokens = 33000},
                 32);
  }
}

MOEKIT_TEST_ON(Large, Device::cuda());

}  // namespace
}  // namespace moekit::test
