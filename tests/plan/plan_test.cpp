#include "support/device_test.h"
#include "support/layer_data.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

constexpr LayerFields kLayer{.experts = 4, .top_k = 2, .hidden = 64, .inter = 32};

class PlanOn : public DeviceTest {};

TEST_P(PlanOn, RefusesBadTensorsBeforeItWrites) {
  const LayerData data({.layer = kLayer, .tokens = 3, .biases = Biases::both}, device());
  const Plan plan(data.spec(), device(), {.max_tokens = 3});
  const Region workspace(device(), plan.workspace_bytes());
  using Edit = void (*)(ExpertWeights&, Batch&);
  const std::pair<Edit, const char*> edits[] = {
      {[](auto& weights, auto&) { weights.down.weight = weights.down.weight.transposed(1, 2); },
       "the down weight must be [4, 64, 32], got [4, 32, 64]"},
      {[](auto& weights, auto&) { weights.gate = {}; }, "the gate weight must be [4, 32, 64], got nothing"},
      {[](auto& weights, auto&) { weights.up.weight.dtype = DType::fp16; }, "must be bf16, got fp16"},
      {[](auto& weights, auto&) { weights.up.weight.data = nullptr; }, "the up weight has a null pointer"},
      {[](auto& weights, auto&) { weights.up.weight.strides[0] = -1; }, "negative stride"},
      {[](auto& weights, auto&) { weights.down.bias = weights.up.bias; }, "the down bias must be [4, 64]"},
      {[](auto&, auto& batch) { batch.x = batch.x.slice(1, 0, 32); }, "x must be [3, 64], got [3, 32]"},
      {[](auto&, auto& batch) { batch.x.strides[1] = 2; }, "each row of x must be adjacent"},
      {[](auto&, auto& batch) { batch.y.strides[0] = 0; }, "the rows of y overlap"},
      {[](auto&, auto& batch) { batch.topk_weights = batch.topk_ids; },
       "topk_weights must be fp32, fp16 or bf16"},
      {[](auto&, auto& batch) { batch.addend = batch.topk_weights; }, "addend must be [3, 64]"}};
  for (const auto& [edit, cause] : edits) {
    ExpertWeights weights = data.weights();
    Batch batch = data.batch();
    edit(weights, batch);
    EXPECT_TRUE(refuses([&] { plan.run(weights, batch, {.workspace = workspace.data()}); }, cause));
  }
  EXPECT_TRUE(refuses([&] { plan.run(data.weights(), data.batch(), {}); }, "needs a workspace"));
  EXPECT_TRUE(
      refuses([&] { Plan(data.spec(), device(), {.max_tokens = 2}).run(data.weights(), data.batch(), {}); },
              "x has 3 tokens, but the plan was made for at most 2"));
  EXPECT_EQ(data.y.memory.read(), std::vector<std::uint8_t>(data.y.memory.size(), kNanPoison));
}

TEST_P(PlanOn, RefusesAnUnknownTacticAndListsTheKnownOnes) {
  const LayerSpec spec(kLayer);
  const auto make = [&] { Plan(spec, device(), {.tactic = "fastest"}); };
  EXPECT_TRUE(refuses(make, "unknown tactic 'fastest'"));
  EXPECT_TRUE(refuses(make, list_tactics(spec, device()).at(0).name));
}

TEST_P(PlanOn, TheWorkspaceNeverFallsAndStopsGrowingAtOneChunk) {
  const Plan plan(LayerSpec(kLayer), device(), {.max_tokens = 1 << 21});
  for (int tokens = 1; tokens <= kDefaultChunkTokens; ++tokens) {
    ASSERT_GE(plan.workspace_bytes(tokens), plan.workspace_bytes(tokens - 1)) << tokens;
  }
  EXPECT_EQ(plan.workspace_bytes(), plan.workspace_bytes(kDefaultChunkTokens));
}

MOEKIT_TEST_ON_EVERY_DEVICE(PlanOn);

TEST(LayerSpec, RefusesSizesPastItsLimits) {
  const std::pair<LayerFields, const char*> cases[] = {
      {{.experts = 4097, .top_k = 1, .hidden = 1, .inter = 1}, "experts must be from 1 to 4096, got 4097"},
      {{.experts = 64, .top_k = 33, .hidden = 1, .inter = 1}, "top_k must be from 1 to 32, got 33"},
      {{.experts = 1, .top_k = 1, .hidden = 0, .inter = 1}, "hidden must be from 1"},
      {{.experts = 4, .top_k = 1, .hidden = 1, .inter = 1, .identity_ids = {3, 2}}, "overlap the ids"}};
  for (const auto& [fields, cause] : cases) {
    EXPECT_TRUE(refuses([layer = fields] { static_cast<void>(LayerSpec(layer)); }, cause));
  }
}

}  // namespace
}  // namespace moekit::test
