#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "layer/activation_slopes.h"
#include "support/faults.h"
#include "support/refusal.h"
#include "support/training_reference.h"

namespace moekit::test {
namespace {

TrainingCase tiny_case() {
  return {.call = {.layer = {.experts = 3, .top_k = 3, .hidden = 8, .inter = 16, .format = Format::fp32},
                   .tokens = 4,
                   .biases = Biases::both},
          .gate_up_rank = 2,
          .down_rank = 3};
}

TEST(TrainingReference, GradientsAreTheFiniteDifferencesOfItsForwardPass) {
  TrainingCase setup = tiny_case();
  setup.call.routes = Routes::scattered;
  setup.call.layer.identity_ids = {5, 1};
  setup.call.spread = kClampingSpread;
  for (const Activation& activation : all_activations()) {
    setup.call.layer.activation = activation;
    setup.call.layer.weight_on_input = ++setup.call.seed % 2 == 0;
    const TrainingData data = TrainingData::drawn(setup);
    const std::vector<double> y_gradient = data.y_gradient.values();
    Values values = values_of(data);
    const Values gradients = reference_passes(data, values, Rounding::none).gradients;
    for (int part = 0; part < kParts; ++part) {
      for (std::size_t index = 0; index < values[part].size(); index += 1 + values[part].size() / 12) {
        constexpr double kStep = 1e-6;
        const double value = values[part][index];
        const auto loss_at = [&](double moved) {
          values[part][index] = moved;
          const std::vector<double> y = reference_passes(data, values, Rounding::none).y;
          values[part][index] = value;
          return std::inner_product(y.begin(), y.end(), y_gradient.begin(), 0.0);
        };
        const double slope = (loss_at(value + kStep) - loss_at(value - kStep)) / (2 * kStep);
        ASSERT_NEAR(gradients[part][index], slope, 1e-6 * (1 + std::abs(slope)))
            << setup.describe() << ", element " << index << " of " << kPartNames[part];
      }
    }
  }
}

TEST(TrainingReference, WithoutAdaptersItsForwardPassIsTheLayers) {
  const TrainingData data =
      TrainingData::drawn({{.layer = {.experts = 3, .top_k = 2, .hidden = 24, .inter = 16},
                            .tokens = 6,
                            .biases = Biases::both,
                            .output = Output::with_addend}});
  EXPECT_EQ(reference_passes(data, values_of(data)).y, expected_of(data.layer).rows);
}

ActivationSlopes slopes_of(std::string_view activation, float gate, float up) {
  ActivationSlopes slopes{};
  with_slopes(Activation::parse(activation), [&](const auto& at) { slopes = at(gate, up); });
  return slopes;
}

TEST(ActivationSlopes, AreThoseOfPyTorchAtKinks) {
  EXPECT_EQ(slopes_of("relu", 0, 0).up, 0);
  EXPECT_GT(slopes_of("clamped_swiglu:limit=7", 7, -7).up, 6);
  EXPECT_LT(slopes_of("clamped_swiglu:limit=7", 7, -7).gate, -7);
  EXPECT_EQ(slopes_of("clamped_swiglu:limit=7", 7.5F, -7.5F).gate, 0);
  EXPECT_EQ(slopes_of("clamped_swiglu:limit=7", 7.5F, -7.5F).up, 0);
}

TEST(ActivationSlopes, StayFiniteFarFromZero) {
  for (const Activation& activation : all_activations()) {
    for (const float far : {-6e4F, -100.0F, 100.0F, 6e4F}) {
      const ActivationSlopes slopes = slopes_of(activation.name(), far, far);
      EXPECT_TRUE(std::isfinite(slopes.value + slopes.gate + slopes.up))
          << activation.name() << " at " << far;
    }
  }
}

TEST(TrainingPlan, SavesOnlyTheFirstProduct) {
  LayerFields layer{.experts = 128, .top_k = 8, .hidden = 2048, .inter = 768};
  EXPECT_EQ(saved_bytes_per_token(LayerSpec(layer)), 8U * 2 * 768 * 2);
  layer.activation = {.kind = Activation::Kind::relu2};
  layer.inter = 33;
  EXPECT_EQ(saved_bytes_per_token(LayerSpec(layer)), 8U * 80);
}

class TrainingArguments : public testing::Test {
 protected:
  void forward() const {
    plan.forward(data.layer.weights(), adapters, data.layer.batch(), saved.data(), {workspace.data()});
  }
  void backward() const {
    plan.backward(data.layer.weights(), adapters, batch, gradients, {workspace.data()});
  }

  TrainingData data = TrainingData::drawn(tiny_case());
  TrainingData results{tiny_case(), Device::cpu()};
  TrainingPlan plan{data.layer.spec(), Device::cpu(), {.max_tokens = 4, .max_rank = 3}};
  Region workspace{Device::cpu(), plan.forward_workspace_bytes(4) + plan.backward_workspace_bytes(4)};
  Region saved{Device::cpu(), 4 * saved_bytes_per_token(plan.spec())};
  Adapters adapters = data.adapters();
  BackwardBatch batch = data.backward_batch(saved.data());
  Gradients gradients = results.as_gradients();
};

TEST_F(TrainingArguments, BadAdaptersAreRefused) {
  const auto run = [&] { forward(); };
  adapters.down_b = adapters.down_b.transposed(1, 2);
  EXPECT_TRUE(refuses(run, "the down adapter's B must be [3, 8, 3], got [3, 3, 8]"));
  adapters = data.adapters();
  adapters.gate_up_a = {};
  EXPECT_TRUE(refuses(run, "the gate adapter's B needs the gate_up adapter's A"));
  adapters = data.adapters();
  adapters.down_scale = NAN;
  EXPECT_TRUE(refuses(run, "must be finite"));
  adapters = data.adapters();
  plan = TrainingPlan(plan.spec(), Device::cpu(), {.max_rank = 2});
  EXPECT_TRUE(refuses(run, "from 1 to the plan's max_rank, 2, got 3"));
}

TEST_F(TrainingArguments, BadGradientsAreRefused) {
  const auto run = [&] { backward(); };
  gradients.down.weight = gradients.down.weight.transposed(1, 2);
  EXPECT_TRUE(refuses(run, "the gradient of the down weight must be [3, 8, 16], got [3, 16, 8]"));
  gradients = results.as_gradients();
  gradients.up.bias.strides[0] = 0;
  EXPECT_TRUE(refuses(run, "the elements of the gradient of the up bias overlap"));
  gradients = results.as_gradients();
  adapters = {};
  EXPECT_TRUE(refuses(run, "the gate_up adapter's A was asked for, but there is no such tensor"));
  batch.saved = nullptr;
  EXPECT_TRUE(refuses(run, "needs what the forward pass saved"));
}

TEST_F(TrainingArguments, TooManyTokensAreRefused) {
  plan = TrainingPlan(plan.spec(), Device::cpu(), {.max_tokens = 3, .max_rank = 3});
  EXPECT_TRUE(refuses([&] { forward(); }, "at most 3"));
  EXPECT_TRUE(refuses([&] { backward(); }, "from 0 to 3, got 4"));
}

}  // namespace
}  // namespace moekit::test
