#include <algorithm>
#include <cmath>

#include "support/conformance.h"
#include "support/refusal.h"

// Faults that give plausible numbers and no error.
namespace moekit::test {
namespace {

constexpr LayerFields kLayer{.experts = 4, .top_k = 2, .hidden = 64, .inter = 32};

LayerFields in_format(Format format, const char* activation = "swiglu") {
  LayerFields layer = kLayer;
  layer.format = format;
  layer.activation = Activation::parse(activation);
  return layer;
}

// In every format, and every input format.
std::vector<LayerFields> in_every_scheme() {
  std::vector<LayerFields> layers;
  for (const Format format : plain_formats()) layers.push_back(in_format(format));
  for (const Scheme& scheme : all_schemes()) {
    layers.emplace_back(in_format(scheme.format)).input_format = scheme.input_format;
  }
  return layers;
}

void fill_matrices(const LayerData& data, Tensor& matrices, Scales& scales, double value) {
  const Format format = data.setup.layer.format;
  if (is_quantized(format)) return scales.fill_with(matrices, format, value);
  matrices.fill(value);
}

std::vector<double> output_of(const Plan& plan, LayerData& data) {
  const Region workspace(data.device, plan.workspace_bytes(data.setup.tokens));
  data.reset_output(kNanPoison);
  plan.run(data.weights(), data.batch(), {.workspace = workspace.data()});
  return data.y.values();
}

class KnownFaults : public ConformanceTest {};

TEST_P(KnownFaults, ABadRowDoesNotSpread) {
  for (const LayerFields& layer : in_every_scheme()) {
    for (const double bad : {NAN, INFINITY}) {
      LayerData clean = LayerData::drawn({.layer = layer, .tokens = 4}).copy_on(device());
      LayerData spoilt = clean.copy_on(device());
      std::vector<double> x = clean.x.values();
      std::fill(x.end() - kLayer.hidden, x.end(), bad);
      spoilt.x.assign(x);
      judge_tactics(clean, [&](const Plan& plan) {
        const std::vector<double> before = output_of(plan, clean);
        const std::vector<double> after = output_of(plan, spoilt);
        // Quantised inputs saturate.
        if (layer.input_format == InputFormat::plain && std::isfinite(after.back()))
          return "hides the bad row";
        return std::equal(before.begin(), before.end() - kLayer.hidden, after.begin()) ? ""
                                                                                       : "changed a good row";
      });
    }
  }
}

// A tile that runs past an expert's last row or column must not let its neighbour's values in.
TEST_P(KnownFaults, AnIdleExpertsWeightsDoNotMatter) {
  for (const Layout& layout : kStoredLayouts) {
    LayerData data = LayerData::drawn({.layer = {.experts = 3, .top_k = 1, .hidden = 72, .inter = 40},
                                       .tokens = 5,
                                       .layout = layout,
                                       .biases = Biases::both});
    data.topk_ids.fill(1);
    for (Tensor* tensor : {&data.up, &data.down, &data.up_bias, &data.down_bias}) {
      std::vector<double> values = tensor->values();
      std::fill_n(values.begin(), values.size() / 3, NAN);
      std::fill_n(values.rbegin(), values.size() / 3, NAN);
      tensor->assign(values);
    }
    check(data, expected_of(data));
  }
}

TEST_P(KnownFaults, RepeatedIdsAreBothSummed) {
  for (const Format format : all_formats()) {
    LayerData data = LayerData::drawn({.layer = in_format(format), .tokens = 1});
    data.topk_ids.assign({0, -1});
    data.topk_weights.assign({1, 0});
    const Expected once = expected_of(data);
    data.topk_ids.assign({0, 0});
    data.topk_weights.assign({0.25, 0.75});
    check(data, once);
  }
}

TEST_P(KnownFaults, NoKernelDropsTheLimit) {
  for (const Format format : all_formats()) {
    LayerData data = LayerData::drawn(
        {.layer = in_format(format, "clamped_swiglu:limit=10"), .tokens = 1, .layout = kSeparateLayout});
    data.x.fill(1);
    fill_matrices(data, data.gate, data.gate_scales, 24.0 / kLayer.hidden);
    fill_matrices(data, data.up, data.up_scales, -32.0 / kLayer.hidden);
    fill_matrices(data, data.down, data.down_scales, 1.0 / kLayer.inter);
    data.topk_weights.assign({0.5, 0.5});
    check(data, {{0}, std::vector<double>(kLayer.hidden, -99.99546)});
  }
}

TEST_P(KnownFaults, SumsFarPastTheRangeOfExpStayFinite) {
  for (const Activation& activation : all_activations()) {
    LayerCase setup{.layer = kLayer, .tokens = 8, .spread = 200};
    setup.layer.activation = activation;
    check(setup);
  }
}

TEST_P(KnownFaults, ZeroIsExactlyZero) {
  for (LayerFields layer : in_every_scheme()) {
    const Expected zeros{{0, 1}, std::vector<double>(2 * kLayer.hidden)};
    LayerData no_input = LayerData::drawn({.layer = layer, .tokens = 2});
    no_input.x.fill(0);
    check(no_input, zeros);
    layer.activation = Activation::parse("relu2");
    LayerData all_negative = LayerData::drawn({.layer = layer, .tokens = 2});
    all_negative.x.fill(1);
    fill_matrices(all_negative, all_negative.up, all_negative.up_scales, -1);
    check(all_negative, zeros);
  }
}

TEST_P(KnownFaults, AnEmptyBatchLeavesThePlanWorking) {
  LayerData data = LayerData::drawn({.layer = kLayer, .tokens = 4}).copy_on(device());
  const Expected expected = expected_of(data);
  const LayerData empty({.layer = kLayer, .tokens = 0}, device());
  ASSERT_EQ(empty.x.view.data, nullptr);
  judge_tactics(data, [&](const Plan& plan) {
    plan.run(data.weights(), empty.batch(), {});
    return fault_in_runs(plan, data, expected);
  });
}

TEST_P(KnownFaults, OddSizesAsTransposedViews) {
  for (const Format format : all_formats()) {
    check({.layer = {.experts = 4, .top_k = 2, .hidden = 1025, .inter = 33, .format = format},
           .tokens = 19,
           .layout = kStoredLayouts[1]});
  }
}

TEST_P(KnownFaults, TheWidthOfIdsChangesNoBit) {
  for (const int tokens : {4, 300}) {
    LayerData narrow = LayerData::drawn({.layer = kLayer, .tokens = tokens}).copy_on(device());
    LayerData wide =
        LayerData::drawn({.layer = kLayer, .tokens = tokens, .id_type = DType::int64}).copy_on(device());
    judge_tactics(narrow, [&](const Plan& plan) {
      return output_of(plan, narrow) == output_of(plan, wide) ? "" : "gives other bits for int64 ids";
    });
  }
}

TEST_P(KnownFaults, IdsAsFloatsAreRefused) {
  LayerData data({.layer = kLayer, .tokens = 4, .id_type = DType::fp32}, device());
  const Plan plan(data.spec(), device());
  EXPECT_TRUE(refuses([&] { output_of(plan, data); }, "topk_ids must be int32 or int64, got fp32"));
}

TEST_P(KnownFaults, WeightsOverwrittenInPlaceAreReadAgain) {
  for (const Format format : all_formats()) {
    const LayerData first = LayerData::drawn({.layer = in_format(format), .tokens = 19});
    const LayerData second = LayerData::drawn({.layer = in_format(format), .tokens = 19, .seed = 2});
    const Expected expected = expected_of(second);
    LayerData data = first.copy_on(device());
    judge_tactics(data, [&](const Plan& plan) {
      data.copy_inputs_from(first);
      output_of(plan, data);
      data.copy_inputs_from(second);
      return fault_in_runs(plan, data, expected);
    });
  }
}

TEST_P(KnownFaults, OnePlanServesOtherTensorsAndTokenCounts) {
  std::vector<std::pair<LayerData, Expected>> calls;
  for (const int tokens : {1, 700, 8, 129, 2}) {
    const LayerData inputs = LayerData::drawn({.layer = kLayer,
                                               .tokens = tokens,
                                               .layout = kStoredLayouts[calls.size() % 4],
                                               .seed = calls.size()});
    calls.emplace_back(inputs.copy_on(device()), expected_of(inputs));
  }
  const auto judge = [&](const Plan& plan) {
    for (auto& [data, expected] : calls) {
      output_of(plan, data);
      const std::string fault = fault_in_output(data, expected);
      if (!fault.empty()) return "at " + data.setup.describe() + ": " + fault;
    }
    return std::string();
  };
  judge_tactics(calls.front().first, judge, 700);
}

// Both kinds of shard are views of the whole layer's weights. Only one slice of `inter` adds the down bias.
TEST_P(KnownFaults, ShardsSumToTheWholeLayer) {
  const LayerFields whole{.experts = 4, .top_k = 2, .hidden = 64, .inter = 384, .format = Format::fp32};
  const LayerData inputs = LayerData::drawn({.layer = whole, .tokens = 19, .biases = Biases::both});
  LayerData data = inputs.copy_on(device());
  data.y.fill(0);
  Batch batch = data.batch();
  batch.addend = batch.y;
  for (const int first_expert : {0, 2}) {
    for (const int first_inner : {0, 192}) {
      const auto cut = [&](const TensorView& view, int inner_dim) {
        return view.slice(0, first_expert, 2).slice(inner_dim, first_inner, 192);
      };
      const auto [gate, up, down, gate_up_input, down_input] = data.weights();
      const ExpertWeights weights{
          {cut(gate.weight, 1), cut(gate.bias, 1)},
          {cut(up.weight, 1), cut(up.bias, 1)},
          {cut(down.weight, 2), first_inner == 0 ? down.bias.slice(0, first_expert, 2) : TensorView()}};
      LayerFields shard = whole;
      shard.experts = 2;
      shard.inter = 192;
      shard.first_expert = first_expert;
      const Plan plan(LayerSpec(shard), device(), {.max_tokens = 19});
      const Region workspace(device(), plan.workspace_bytes());
      plan.run(weights, batch, {.workspace = workspace.data()});
      ASSERT_TRUE(workspace.guards_intact());
    }
  }
  EXPECT_EQ(fault_in_output(data, expected_of(inputs)), "");
}

MOEKIT_TEST_ON_EVERY_DEVICE(KnownFaults);

TEST(ConformanceChecks, RejectZerosSlightErrorsAndStrayWrites) {
  for (const Format format : all_formats()) {
    LayerData data =
        LayerData::drawn({.layer = in_format(format), .tokens = 4, .batch_spacing = Spacing::padded});
    const Expected expected = expected_of(data);
    EXPECT_NE(fault_in_output(data, expected), "");
    data.y.fill(0);
    EXPECT_NE(fault_in_output(data, expected), "");
    std::vector<double> slightly_off = expected.rows;
    for (double& value : slightly_off) value *= 1.02;
    data.y.assign(slightly_off);
    EXPECT_NE(fault_in_output(data, expected), "");

    data.y.assign(expected.rows);
    EXPECT_EQ(fault_in_output(data, expected), "");
    const auto size = static_cast<std::ptrdiff_t>(data.y.memory.size());
    for (const std::ptrdiff_t offset : {std::ptrdiff_t{-1}, size - 1, size}) {
      data.y.memory.data()[offset] = std::byte{0};
      EXPECT_NE(fault_in_output(data, expected), "") << offset;
      data.y.memory.data()[offset] = std::byte{kNanPoison};
    }
  }
}

}  // namespace
}  // namespace moekit::test
