#include "moekit/quantize.h"
#include "moekit/reference.h"
#include "support/device_test.h"
#include "support/faults.h"
#include "support/gpu.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

constexpr LayerFields kLayer{.experts = 3, .top_k = 2, .hidden = 160, .inter = 96};

class OwnedExperts : public DeviceTest {
 protected:
  static std::string fault_in_run(const QuantizedExperts& experts, const LayerData& inputs,
                                  const LayerSpec& spec, const Expected& expected, double limit) {
    const LayerData data = inputs.copy_on(device());
    const Plan plan(spec, device(), {.max_tokens = inputs.setup.tokens});
    const Region workspace(device(), plan.workspace_bytes());
    plan.run(experts.weights(), data.batch(), {.workspace = workspace.data()});
    return fault_in_output(data.y, expected, limit);
  }
};

TEST_P(OwnedExperts, UploadKeepsEveryTensorWhateverItsStrides) {
  for (const Format format : all_formats()) {
    if (!is_quantized(format)) continue;
    for (const Layout& layout : kStoredLayouts) {
      LayerCase setup{.layer = kLayer,
                      .tokens = 5,
                      .layout = layout,
                      .biases = Biases::both,
                      .weight_spacing = Spacing::padded};
      setup.layer.transforms_inputs = format == Format::int4;
      if (format == Format::int4)
        setup.quantized = {.zero_points = true, .order = true, .pre_scale = DType::fp32};
      const InputFormat input =
          input_formats_for(format).at(format == Format::int8 || layout.interleaved ? 0 : 1);
      const LayerData inputs = LayerData::drawn(setup.in({format, input}));
      const QuantizedExperts experts = QuantizedExperts::upload(inputs.spec(), device(), inputs.weights());
      EXPECT_EQ(experts.weights().up.packing, packing_for(device(), format, kLayer.inter, kLayer.hidden));
      EXPECT_EQ(fault_in_run(experts, inputs, inputs.spec(), expected_of(inputs),
                             reference::error_limit(inputs.spec())),
                "")
          << inputs.setup.describe();
    }
  }
}

// int8 is off by 3 / 127 / √12 = 0.7% in each of three matrices, which is 1.2% in all.
TEST_P(OwnedExperts, QuantisedWeightsGiveNearlyThePlainAnswer) {
  const LayerData inputs =
      LayerData::drawn({.layer = kLayer, .tokens = 9, .layout = kStoredLayouts[3], .biases = Biases::both});
  const LayerSpec spec(inputs.setup.in({Format::int8, InputFormat::plain}).layer);
  const QuantizedExperts experts = QuantizedExperts::quantize(spec, device(), inputs.weights());
  EXPECT_EQ(fault_in_run(experts, inputs, spec, expected_of(inputs), 2 * 0.012), "");
}

TEST_P(OwnedExperts, EqualTransformsGetAStrideOfZero) {
  for (const bool equal : {false, true}) {
    const LayerData inputs =
        LayerData::drawn(LayerCase{.layer = kLayer, .quantized = {.one_transform = equal}}.in(
            {Format::fp8, InputFormat::fp8_static}));
    const QuantizedExperts experts = QuantizedExperts::upload(inputs.spec(), device(), inputs.weights());
    EXPECT_EQ(experts.weights().gate_up_input.scale.strides[0], equal ? 0 : 1);
  }
}

TEST_P(OwnedExperts, ErrorsNameTheExpert) {
  LayerCase setup = LayerCase{.layer = kLayer, .biases = Biases::down, .quantized = {.order = true}}.in(
      {Format::int4, InputFormat::plain});
  setup.layer.transforms_inputs = true;
  LayerData inputs = LayerData::drawn(setup);
  const auto loses_a_bias = [&](int expert) {
    ExpertWeights one = slice_experts(inputs.weights(), expert, 1);
    if (expert == 2) one.down.bias = {};
    return one;
  };
  EXPECT_TRUE(refuses([&] { QuantizedExperts::upload(inputs.spec(), device(), loses_a_bias); },
                      "expert 2: a bias must be as in expert 0, bf16 [1, 160], got nothing"));
  inputs.down_input.order.fill(kLayer.inter);
  EXPECT_TRUE(refuses([&] { QuantizedExperts::upload(inputs.spec(), device(), inputs.weights()); },
                      "expert 0: each entry of down_input.order must be from 0 to 95, got 96"));
}

// Memory is read whenever an expert is asked for. Buffers are kept from one expert to the next, so that sees
// the peak.
TEST_P(OwnedExperts, PeakMemoryStaysUnderAFifthMoreThanThePackedSize) {
  const int width = on_gpu() ? 4096 : 512;
  const Tensor matrix = Tensor::normal(Device::cpu(), DType::bf16, {1, width, width}, 1);
  for (const Format format : {Format::mxfp4, Format::int4}) {
    const auto load = [&](int experts, std::size_t& peak) {
      const LayerSpec spec(
          {.experts = experts, .top_k = 1, .hidden = width, .inter = width, .format = format});
      return QuantizedExperts::quantize(spec, device(), [&](int /*expert*/) {
        peak = std::max(peak, bytes_in_use(device()));
        return ExpertWeights{{matrix.view}, {matrix.view}, {matrix.view}};
      });
    };
    std::size_t peak = 0;
    load(1, peak);  // Loads the kernels and starts the threads.
    const std::size_t before = peak = bytes_in_use(device());
    const QuantizedExperts experts = load(8, peak);
    if (peak == 0) GTEST_SKIP() << "this allocator does not say what is in use";
    const double packed = 8 * 3 * (format == Format::mxfp4 ? 4.25 : 4.125) / 8 * width * width;
    EXPECT_NEAR(static_cast<double>(experts.bytes()), packed, 0.05 * packed);
    EXPECT_GT(static_cast<double>(peak - before), 0.9 * packed);
    EXPECT_LT(static_cast<double>(peak - before), 1.2 * packed);
  }
}

MOEKIT_TEST_ON_EVERY_DEVICE(OwnedExperts);

}  // namespace
}  // namespace moekit::test
