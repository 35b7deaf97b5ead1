#include <gmock/gmock.h>

#include <cmath>
#include <map>

#include "support/device_test.h"
#include "support/refusal.h"
#include "support/route_case.h"

namespace moekit::test {
namespace {

using testing::ElementsAre;
using Values = std::vector<double>;

// The expected weights are given to six places.
auto near(const Values& expected) { return testing::Pointwise(testing::DoubleNear(2e-6), expected); }

Routing grouped(const char* method, int top_k, int kept_groups, int groups, float scale = 1) {
  Routing routing = Routing::method(method, top_k);
  routing.kept_groups = kept_groups;
  routing.groups = groups;
  routing.scale = scale;
  return routing;
}

struct Routed {
  Values ids;
  Values weights;
};

class Route : public DeviceTest {
 protected:
  // A vector that lives as long as the test.
  TensorView vector(const Values& values, DType type = DType::fp32) {
    return kept_.emplace_back(Tensor::of(device(), type, {std::ssize(values)}, values)).view;
  }

  // `tensors` brings the optional inputs.
  static Routed run(const Routing& routing, const Values& logits, RouteTensors tensors = {}, int tokens = 1) {
    const Tensor input = Tensor::of(device(), DType::fp32, {tokens, std::ssize(logits) / tokens}, logits);
    const Tensor ids(device(), DType::int32, {tokens, routing.top_k + routing.fused_shared});
    const Tensor weights(device(), DType::fp32, {tokens, routing.top_k + routing.fused_shared});
    tensors.logits = input.view;
    tensors.topk_ids = ids.view;
    tensors.topk_weights = weights.view;
    route(device(), routing, tensors, {});
    return {ids.values(), weights.values()};
  }

  static void check(const RouteCase& setup) { EXPECT_EQ(fault_in_route(device(), setup), ""); }

 private:
  std::vector<Tensor> kept_;
};

// Softmax gives 0.1, 0.4, 0.2 and 0.3 for these logits, and the sigmoid 1/2, 4/5, 2/3 and 3/4.
const Values kLogits = {0, std::log(4), std::log(2), std::log(3)};

TEST_P(Route, EachMethodGivesItsOwnWeights) {
  const double root_5 = std::sqrt(std::log(5));
  const double root_4 = std::sqrt(std::log(4));
  const std::map<std::string_view, Values> expected = {
      {"softmax", {0.4, 0.3}},
      {"renormalize", {4. / 7, 3. / 7}},
      {"gpt_oss", {4. / 7, 3. / 7}},
      {"deepseek_v2", {0.4, 0.3}},
      {"deepseek_v3", {0.8 / 1.55, 0.75 / 1.55}},
      {"minimax", {0.8 / 1.55, 0.75 / 1.55}},
      {"deepseek_v4", {root_5 / (root_5 + root_4), root_4 / (root_5 + root_4)}},
      {"ernie", {4. / 7, 3. / 7}},
      {"longcat", {0.4, 0.3}},
      {"llama4", {0.8, 0.75}},
      {"gemma4", {4. / 7, 3. / 7}},
      {"sparsemixer", {1, 1}}};
  ASSERT_EQ(Routing::method_names().size(), expected.size());
  for (const auto& [name, weights] : expected) {
    const Routed routed = run(Routing::method(name, 2), kLogits);
    EXPECT_THAT(routed.ids, ElementsAre(1, 3)) << name;
    EXPECT_THAT(routed.weights, near(weights)) << name;
  }
}

TEST_P(Route, TheSelectionBiasChoosesButNeverWeighs) {
  const Routed routed =
      run(grouped("ernie", 2, 1, 1, 2.5F), kLogits, {.selection_bias = vector({0.35, 0, 0, 0})});
  EXPECT_THAT(routed.ids, ElementsAre(0, 1));
  EXPECT_THAT(routed.weights, near({2.5 * 0.2, 2.5 * 0.8}));
}

TEST_P(Route, ExpertScalesComeAfterNormalising) {
  const Routed routed = run(Routing::method("gemma4", 2), kLogits, {.expert_scale = vector({9, 7, 9, 14})});
  EXPECT_THAT(routed.weights, near({4, 6}));
}

TEST_P(Route, DeepSeekV2AndV3ScoreGroupsDifferently) {
  EXPECT_THAT(run(grouped("deepseek_v2", 2, 1, 2), kLogits).ids, ElementsAre(1, 0));
  EXPECT_THAT(run(grouped("deepseek_v3", 2, 1, 2), kLogits).ids, ElementsAre(3, 2));
}

TEST_P(Route, ADroppedGroupNeverBeatsANegativeScore) {
  const TensorView bias = vector({-2, -2, -2, -2, -1, -1, -2, -2});
  const Routed routed = run(grouped("deepseek_v3", 2, 1, 4), Values(8), {.selection_bias = bias});
  EXPECT_THAT(routed.ids, ElementsAre(4, 5));
  EXPECT_THAT(routed.weights, near({0.5, 0.5}));
}

TEST_P(Route, TheLowerIndexWinsATie) {
  Values logits(100, -1);
  logits[3] = -0.0;
  logits[34] = logits[35] = logits[97] = 0;
  EXPECT_THAT(run(Routing::method("softmax", 6), logits).ids, ElementsAre(3, 34, 35, 97, 0, 1));
  EXPECT_THAT(run(grouped("deepseek_v3", 3, 2, 4), Values(8)).ids, ElementsAre(0, 1, 2));
}

TEST_P(Route, SaturatedScoresDoNotTie) {
  EXPECT_THAT(run(Routing::method("llama4", 2), {30, 40, 50}).ids, ElementsAre(2, 1));
  EXPECT_THAT(run(Routing::method("softmax", 2), {-300, -200, 500}).ids, ElementsAre(2, 1));
  EXPECT_THAT(run(Routing::method("deepseek_v4", 2), {100, 400, 0}).weights, near({2. / 3, 1. / 3}));
}

TEST_P(Route, AZeroSumGivesZeroWeights) {
  for (const char* method : {"deepseek_v3", "minimax", "deepseek_v4"}) {
    EXPECT_THAT(run(Routing::method(method, 2), {-500, -400, -300}).weights, ElementsAre(0, 0)) << method;
  }
}

TEST_P(Route, ANanRanksLast) {
  const Values logits = {NAN, -INFINITY, 1, -NAN};
  for (const TensorView& bias : {TensorView(), vector({9, 0, 0, 9})}) {
    const Routed routed = run(Routing::method("softmax", 4), logits, {.selection_bias = bias});
    EXPECT_THAT(routed.ids, ElementsAre(2, 1, 0, 3));
    EXPECT_THAT(routed.weights, ElementsAre(1, 0, 0, 0));
  }
}

TEST_P(Route, ABadRowKeepsItsIdsInRangeAndDoesNotSpread) {
  constexpr int kExperts = 40;
  const Values clean = Tensor::normal(Device::cpu(), DType::fp32, {4, kExperts}, 1).values();
  for (const std::string_view name : Routing::method_names()) {
    Routing routing = Routing::method(name, 2);
    RouteTensors tensors;
    if (name == "deepseek_v2" || name == "deepseek_v3") routing.groups = 4;
    if (name == "deepseek_v3" || name == "longcat")
      tensors.selection_bias = vector(row_of(clean, 0, kExperts));
    const Routed before = run(routing, clean, tensors, 4);
    for (const double bad : {NAN, INFINITY, -INFINITY}) {
      SCOPED_TRACE(testing::Message() << name << " with " << bad);
      Values logits = clean;
      std::fill_n(logits.rbegin(), kExperts, bad);
      const Routed after = run(routing, logits, tensors, 4);
      EXPECT_EQ(row_of(after.ids, 0, 6), row_of(before.ids, 0, 6));
      EXPECT_EQ(row_of(after.weights, 0, 6), row_of(before.weights, 0, 6));
      EXPECT_NE(after.ids[6], after.ids[7]);
      for (const int slot : {6, 7}) {
        EXPECT_TRUE(after.ids[slot] >= 0 && after.ids[slot] < kExperts);
        EXPECT_TRUE(std::isfinite(after.weights[slot]));
      }
    }
  }
}

TEST_P(Route, SparsemixerSharesAmongNearLogits) {
  const Routing routing = Routing::method("sparsemixer", 2);
  // 9.9 is within 2% of 10, and 9.75 is within 2% of 9.9 alone.
  const Routed routed = run(routing, {9.75, 10, 1, 9.9});
  EXPECT_THAT(routed.ids, ElementsAre(1, 3));
  EXPECT_THAT(routed.weights, near({0.524979, 0.537430}));
  EXPECT_THAT(run(routing, {0, 0, 0, -1}).weights, near({1. / 3, 1. / 2}));
}

TEST_P(Route, SmallTableLookUpsStayInsideTheTable) {
  Tensor table(device(), DType::int64, {3, 2}, Spacing::packed, Fence::allocation);
  table.assign({0, 1, 2, 4, -7, 0x1p32});
  Values logits;
  for (int token = 0; token < 6; ++token) logits.insert(logits.end(), kLogits.begin(), kLogits.end());
  const Routed routed =
      run(Routing::method("minimax", 2), logits,
          {.token_ids = vector({0, 1, 2, 3, -1, 0x1p40}, DType::int64), .expert_table = table.view}, 6);
  EXPECT_THAT(routed.ids, near({0, 1, 2, -1, -1, -1, -1, -1, -1, -1, -1, -1}));
  EXPECT_THAT(routed.weights, near({0.5 / 1.3, 0.8 / 1.3, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0}));
}

TEST_P(Route, FusedSharedExpertsAreNeitherNormalisedNorScaled) {
  Routing routing = grouped("renormalize", 2, 1, 1, 7);
  routing.fused_shared = 2;
  const Routed routed = run(routing, kLogits);
  EXPECT_THAT(routed.ids, ElementsAre(1, 3, 4, 5));
  EXPECT_THAT(routed.weights, near({4, 3, 1, 1}));
  EXPECT_THAT(run(routing, kLogits, {.shared_gate_logits = vector({std::log(3)})}).weights,
              near({4, 3, 0.75, 0.75}));
}

TEST_P(Route, EveryMethodMatchesThePlainOne) {
  for (const std::string_view name : Routing::method_names()) {
    for (const auto& [experts, top_k] :
         {std::pair{2, 2}, {10, 3}, {33, 32}, {128, 8}, {896, 16}, {4096, 32}}) {
      const bool mixer = name == "sparsemixer";
      RouteCase setup{.routing = Routing::method(name, mixer ? 2 : top_k), .experts = experts};
      check(setup);
      setup.selection_bias = !mixer;
      setup.expert_scale = true;
      setup.float_type = experts > 100 ? DType::bf16 : DType::fp16;
      setup.id_type = DType::int64;
      setup.transposed = true;
      check(setup);
    }
  }
}

TEST_P(Route, GroupsMatchThePlainOnes) {
  for (const bool bias : {false, true}) {
    check({.routing = grouped("deepseek_v2", 6, 3, 8, 16),
           .experts = 160,
           .tokens = 300,
           .selection_bias = bias});
    check({.routing = grouped("deepseek_v3", 8, 4, 8, 2.5F),
           .experts = 256,
           .tokens = 300,
           .selection_bias = bias});
    check({.routing = grouped("deepseek_v3", 6, 3, 50), .experts = 100, .selection_bias = bias});
  }
}

TEST_P(Route, SmallCasesAtTheLimits) {
  check({.routing = grouped("deepseek_v3", kMaxTopK, 9, kMaxGroups),
         .experts = kMaxRouterOutputs,
         .tokens = 3,
         .selection_bias = true,
         .fence = Fence::allocation});
  check({.routing = Routing::method("softmax", 1), .experts = 1, .tokens = 5, .fence = Fence::allocation});
  check({.routing = Routing::method("softmax", 2), .experts = 8, .tokens = 0});
}

TEST_P(Route, RefusalsNameTheCause) {
  const Routing routing = Routing::method("softmax", 2);
  const auto refused = [&](const Routing& settings, const RouteTensors& tensors, const char* cause) {
    EXPECT_TRUE(refuses([&] { run(settings, kLogits, tensors); }, cause));
  };
  const Tensor table = Tensor::of(device(), DType::int32, {1, 2}, {0, 1});
  const TensorView token = vector({0}, DType::int32);
  refused(Routing::method("softmax", 5), {}, "top_k is 5, but there are only 4 experts");
  refused(grouped("deepseek_v3", 2, 1, 3), {}, "4 experts do not form 3 equal groups");
  refused(grouped("deepseek_v3", 3, 1, 2), {}, "hold only 2 experts");
  refused(grouped("deepseek_v3", 2, 2, 4), {}, "needs two experts");
  refused(grouped("deepseek_v3", 2, 3, 2), {}, "kept_groups must be from 1 to 2, got 3");
  refused(grouped("softmax", 2, 1, 1, NAN), {}, "scale must be finite");
  refused(Routing::method("sparsemixer", 3), {}, "sparsemixer chooses 2 experts");
  refused(Routing::method("sparsemixer", 2), {.selection_bias = vector(kLogits)}, "takes no selection_bias");
  refused(routing, {.selection_bias = vector({0})}, "selection_bias must be [4], got [1]");
  refused(routing, {.expert_table = table.view}, "token_ids must be [1], got nothing");
  refused(routing, {.token_ids = token}, "without an expert_table");
  refused(routing, {.token_ids = vector({0}), .expert_table = table.view},
          "token_ids must be int32 or int64");
  refused(routing, {.shared_gate_logits = vector({0})}, "fused_shared is 0");
  EXPECT_TRUE(refuses([] { Routing::method("top_p", 2); },
                      "unknown routing method 'top_p'; the methods are softmax,"));
}

MOEKIT_TEST_ON_EVERY_DEVICE(Route);

}  // namespace
}  // namespace moekit::test
