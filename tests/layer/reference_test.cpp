#include "layer/reference.h"

#include <gmock/gmock.h>

#include <cmath>

#include "support/device_test.h"
#include "support/faults.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

using testing::ElementsAre;

TEST(Reference, GatedActivationsGiveTheCheckValues) {
  struct Row {
    const char* name;
    double at_8_and_minus_9;
    double at_minus_1_and_2;
  };
  for (const Row& row :
       {Row{"swiglu", -71.97585, -0.53788},
        Row{"clamped_swiglu:alpha=1.702,beta=1,limit=7", -41.99972, -0.46261},
        Row{"step_swiglu:limit=7", -49, -0.53788}, Row{"geglu", -72, -0.31731},
        Row{"geglu_tanh", -72, -0.31762}, Row{"situ:gate_cap=4,up_cap=25", -33.26842, -0.52583}}) {
    const Activation activation = Activation::parse(row.name);
    EXPECT_NEAR(reference::activate(activation, 8, -9), row.at_8_and_minus_9, 6e-6) << row.name;
    EXPECT_NEAR(reference::activate(activation, -1, 2), row.at_minus_1_and_2, 6e-6) << row.name;
  }
  EXPECT_NEAR(reference::activate(Activation::parse("clamped_swiglu:limit=10"), 20, -30), -99.99546, 6e-6);
}

TEST(Reference, PlainActivationsIgnoreTheGate) {
  for (const auto& [name, at_minus_1, at_3] : {std::tuple{"relu2", 0.0, 9.0},
                                               {"relu", 0, 3},
                                               {"silu", -0.268941, 2.857722},
                                               {"gelu", -0.158655, 2.995950},
                                               {"gelu_tanh", -0.158808, 2.996363},
                                               {"identity", -1, 3}}) {
    EXPECT_NEAR(reference::activate(Activation::parse(name), 5, -1), at_minus_1, 1e-6) << name;
    EXPECT_NEAR(reference::activate(Activation::parse(name), 5, 3), at_3, 1e-6) << name;
  }
}

// The held expert, id 3, is f(x) = [1, −2]·relu2(x₀ + 2·x₁ − 1) + [10, 20].
TEST(Reference, GivesALayerWorkedByHand) {
  LayerData data({.layer = {.experts = 1,
                            .top_k = 3,
                            .hidden = 2,
                            .inter = 1,
                            .activation = Activation::parse("relu2"),
                            .format = Format::fp32,
                            .first_expert = 3,
                            .identity_ids = {8, 1}},
                  .tokens = 1,
                  .biases = Biases::both,
                  .output = Output::with_addend},
                 Device::cpu());
  data.up.assign({1, 2});
  data.up_bias.assign({-1});
  data.down.assign({1, -2});
  data.down_bias.assign({10, 20});
  data.x.assign({2, 2});
  data.topk_ids.assign({3, 2, 8});
  data.topk_weights.assign({0.5, 7, 0.25});
  data.addend.assign({100, 200});
  EXPECT_THAT(expected_of(data).rows, ElementsAre(100 + 0.5 * (25 + 10) + 0.5, 200 + 0.5 * (-50 + 20) + 0.5));
  data.setup.layer.weight_on_input = true;
  EXPECT_THAT(expected_of(data).rows, ElementsAre(100 + (4 + 10) + 0.5, 200 + (-8 + 20) + 0.5));
}

// Near 256, bf16 holds only even numbers.
TEST(Reference, RoundsTheActivationAndEachExpertsOutput) {
  LayerData data(
      {.layer =
           {.experts = 1, .top_k = 1, .hidden = 2, .inter = 1, .activation = Activation::parse("identity")},
       .tokens = 1,
       .biases = Biases::down,
       .output = Output::with_addend},
      Device::cpu());
  data.x.assign({256, 0.5});
  data.up.assign({1, 1});
  data.down.assign({1, 1});
  data.down_bias.assign({-256, 0.5});
  data.topk_ids.assign({0});
  data.topk_weights.assign({1});
  data.addend.assign({0, -256});
  EXPECT_THAT(expected_of(data).rows, ElementsAre(0, 0));
}

TEST(Reference, SamplesHoldTheFirstAndLastTokens) {
  EXPECT_THAT(reference::sample_tokens(0, 8, 1), ElementsAre());
  EXPECT_THAT(reference::sample_tokens(3, 8, 1), ElementsAre(0, 1, 2));
  const std::vector<std::int64_t> sample = reference::sample_tokens(1000, 4, 1);
  EXPECT_THAT(sample, ElementsAre(0, testing::Gt(0), testing::Gt(sample.at(1)), 999));
  EXPECT_EQ(sample, reference::sample_tokens(1000, 4, 1));
  EXPECT_NE(sample, reference::sample_tokens(1000, 4, 2));
}

class ReferenceOn : public DeviceTest {};

TEST_P(ReferenceOn, ErrorIsRelativeToEachRow) {
  const Tensor y = Tensor::of(device(), DType::fp32, {4, 2}, {3, 5, 300, 400, 0, 0, NAN, 1});
  const auto error = [&](const std::vector<std::int64_t>& tokens, const std::vector<double>& expected) {
    return reference::worst_row_error(device(), y.view, tokens, expected);
  };
  EXPECT_DOUBLE_EQ(error({0, 1}, {3, 4, 300, 400}), 0.2);
  EXPECT_EQ(error({2}, {0, 0}), 0);
  EXPECT_EQ(error({2}, {3, 4}), 1);
  EXPECT_EQ(error({0}, {0, 0}), INFINITY);
  EXPECT_EQ(error({3, 1}, {1, 1, 300, 400}), INFINITY);
  EXPECT_TRUE(refuses([&] { error({4}, {0, 0}); }, "token must be from 0 to 3, got 4"));
  EXPECT_TRUE(refuses([&] { error({0}, {0}); }, "hold 2 values, but 1 are expected"));
}

TEST_P(ReferenceOn, ASampleGivesTheSameRowsInEveryLayout) {
  for (const Layout& layout : all_layouts()) {
    const LayerData host = LayerData::drawn({.layer = {.experts = 5, .top_k = 2, .hidden = 20, .inter = 17},
                                             .tokens = 9,
                                             .layout = layout,
                                             .biases = Biases::both,
                                             .output = Output::with_addend,
                                             .weight_spacing = Spacing::padded,
                                             .batch_spacing = Spacing::misaligned});
    std::vector<double> first_and_last = expected_of(host).rows;
    first_and_last.erase(first_and_last.begin() + 20, first_and_last.end() - 20);
    EXPECT_EQ(expected_of(host.copy_on(device()), 2).rows, first_and_last) << layout.name;
  }
}

MOEKIT_TEST_ON_EVERY_DEVICE(ReferenceOn);

}  // namespace
}  // namespace moekit::test
