#include <cstdlib>

#include "support/conformance.h"
#include "support/gpu.h"

// The decode kernel divides a layer's weights among all warps of a GPU, so small layers leave most of it
// idle.
namespace moekit::test {
namespace {

class FewTokens : public ConformanceTest {
 protected:
  static std::string choice_for(const LayerCase& setup, PlanOptions options = {}) {
    const LayerData data(setup, device());
    options.max_tokens = setup.tokens;
    options.use_tables = false;
    return std::string(Plan(data.spec(), device(), options).tactic_for(data.weights(), data.batch()));
  }
};

// Blocks get several units, from two tiles, which their warps split at uneven places.
TEST_P(FewTokens, SharesThatSpanTilesAndEndWithinUnits) {
  leave_out("simt");
  for (const int tokens : {1, 2, 5}) {
    LayerCase setup{.layer = {.experts = 5, .top_k = 3, .hidden = 1696, .inter = 1120},
                    .tokens = tokens,
                    .routes = tokens == 2 ? Routes::scattered : Routes::uniform,
                    .biases = Biases::both};
    check(setup);
    check_in_next_scheme(setup);
  }
}

// Too long for a block to hold eight of, so an expert's tokens take more tiles.
TEST_P(FewTokens, LongRows) {
  leave_out("simt");
  for (const int hidden : {7168, 20000, 40000}) {
    check({.layer = {.experts = 2, .top_k = 1, .hidden = hidden, .inter = 48}, .tokens = 11});
  }
}

// The other layer keeps a few multiprocessors for long, so some blocks cannot start until others have ended.
TEST_P(FewTokens, BesideAnotherStreamsKernel) {
  const LayerData other({.layer = {.experts = 1, .top_k = 1, .hidden = 1 << 18, .inter = 128}, .tokens = 1},
                        device());
  const Plan other_plan(other.spec(), device(), {.max_tokens = 1, .tactic = "sm80"});
  const Region other_workspace(device(), other_plan.workspace_bytes());
  const LayerData inputs =
      LayerData::drawn({.layer = {.experts = 8, .top_k = 4, .hidden = 1024, .inter = 768}, .tokens = 1});
  const Expected expected = expected_of(inputs);
  LayerData data = inputs.copy_on(device());
  judge_tactics(data, [&](const Plan& plan) {
    Region workspace(device(), plan.workspace_bytes());
    workspace.poison(kNanPoison);
    data.reset_output(kNanPoison);
    run_side_by_side(
        [&](void* stream) {
          other_plan.run(other.weights(), other.batch(),
                         {.workspace = other_workspace.data(), .stream = stream});
        },
        [&](void* stream) {
          plan.run(data.weights(), data.batch(), {.workspace = workspace.data(), .stream = stream});
        });
    return fault_in_output(data, expected);
  });
}

TEST_P(FewTokens, TheCostModelTakesDecodeOnlyWhileStartingUpMatters) {
  if (gpu_info().capability != 90 || std::getenv("CUDA_FORCE_PTX_JIT") != nullptr)
    GTEST_SKIP() << "it needs Hopper's code";
  LayerCase setup{.layer = {.experts = 64, .top_k = 8, .hidden = 2048, .inter = 768}, .tokens = 1};
  EXPECT_EQ(choice_for(setup), "decode.split");
  EXPECT_TRUE(choice_for(setup, {.batch_invariant = true}).starts_with("sm90."));
  setup.tokens = 8;
  EXPECT_TRUE(choice_for(setup).starts_with("sm90."));
  EXPECT_EQ(choice_for(setup, {.tactic = "decode"}), "decode.split");
  // A small shard gets few of those tokens.
  EXPECT_EQ(choice_for(setup, {.total_experts = 1024}), "decode.split");
}

MOEKIT_TEST_ON(FewTokens, Device::cuda());

}  // namespace
}  // namespace moekit::test
