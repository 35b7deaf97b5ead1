#include "support/gpu.h"

#include <cstdlib>
#include <deque>

#include "moekit/error.h"
#include "support/conformance.h"

namespace moekit::test {
namespace {

class Graphs : public ConformanceTest {
 protected:
  // Captures each tactic once, then replays it over other weights, inputs and routings at the same addresses.
  void check_replays(LayerCase setup) {
    LayerData data = LayerData::drawn(setup).copy_on(device());
    std::deque<std::pair<LayerData, Expected>> rounds;
    for (const Routes routes : {Routes::uniform, Routes::one_expert, Routes::none, Routes::scattered}) {
      setup.routes = routes;
      ++setup.seed;
      LayerData inputs = LayerData::drawn(setup);
      Expected expected = expected_of(inputs);
      rounds.emplace_back(std::move(inputs), std::move(expected));
    }
    judge_tactics(data, [&](const Plan& plan) {
      const Region workspace(device(), plan.workspace_bytes());
      const auto replay = capture_graph([&](void* stream) {
        plan.run(data.weights(), data.batch(), {.workspace = workspace.data(), .stream = stream});
      });
      for (const auto& [inputs, expected] : rounds) {
        data.copy_inputs_from(inputs);
        data.reset_output(kNanPoison);
        replay();
        const std::string fault = fault_in_output(data, expected);
        if (!fault.empty()) return "replaying with " + inputs.setup.describe() + ": " + fault;
      }
      return std::string();
    });
  }
};

TEST_P(Graphs, ReplayWithOtherRoutingsAndWeights) {
  for (const int tokens : {1, 19, 256, 3000}) {
    check_replays({.layer = {.experts = 10, .top_k = 3, .hidden = 136, .inter = 72}, .tokens = tokens});
  }
  check_replays({.layer = {.experts = 10, .top_k = 3, .hidden = 33, .inter = 17, .format = Format::fp32},
                 .tokens = 73,
                 .chunk_tokens = 32});
}

// Kernels that start before the previous one ends must still wait for its output, and for its workspace.
TEST_P(Graphs, LayersFollowEachOtherWithoutAPause) {
  constexpr int kLayers = 4;
  for (const int tokens : {2, 200}) {
    LayerData data = LayerData::drawn({.layer = {.experts = 16,
                                                 .top_k = 4,
                                                 .hidden = 264,
                                                 .inter = 136,
                                                 .activation = {.kind = Activation::Kind::identity}},
                                       .tokens = tokens,
                                       .output = Output::over_x})
                         .copy_on(device());
    judge_tactics(data, [&](const Plan& plan) {
      Region workspace(device(), plan.workspace_bytes());
      const auto run_on = [&](void* stream) {
        plan.run(data.weights(), data.batch(), {.workspace = workspace.data(), .stream = stream});
      };
      data.reset_output(kNanPoison);
      for (int layer = 0; layer < kLayers; ++layer) {
        run_on(nullptr);
        workspace.poison(kNanPoison);
      }
      const auto with_pauses = data.y.memory.read();
      data.reset_output(kNanPoison);
      capture_graph([&](void* stream) {
        for (int layer = 0; layer < kLayers; ++layer) run_on(stream);
      })();
      return data.y.memory.read() == with_pauses ? "" : "gives other bits when layers run back to back";
    });
  }
}

TEST_P(Graphs, OutliveALongerCall) {
  constexpr LayerFields kLayer{.experts = 8, .top_k = 2, .hidden = 64, .inter = 32};
  const LayerData inputs = LayerData::drawn({.layer = kLayer, .tokens = 4});
  const Expected expected = expected_of(inputs);
  LayerData few = inputs.copy_on(device());
  const LayerData many = LayerData::drawn({.layer = kLayer, .tokens = 4096}).copy_on(device());
  const auto judge = [&](const Plan& plan) -> std::string {
    const Region workspace(device(), plan.workspace_bytes(4));
    const auto replay = capture_graph([&](void* stream) {
      plan.run(few.weights(), few.batch(), {.workspace = workspace.data(), .stream = stream});
    });
    {
      const Region other_workspace(device(), plan.workspace_bytes(), Fence::allocation);
      plan.run(many.weights(), many.batch(), {.workspace = other_workspace.data()});
    }
    const Region canary(device(), plan.workspace_bytes(), Fence::allocation);
    few.reset_output(kNanPoison);
    replay();
    if (canary.read() != std::vector<std::uint8_t>(canary.size(), kNanPoison)) return "wrote into the canary";
    return workspace.guards_intact() ? fault_in_output(few, expected) : "overran workspace_bytes(4)";
  };
  judge_tactics(few, judge, 4096);
}

MOEKIT_TEST_ON(Graphs, Device::cuda());

class FastBackEnds : public DeviceTest {};

// The other tests skip a tactic that refuses, so they would pass if every case fell to the general kernel.
TEST_P(FastBackEnds, AcceptAligned16BitCasesInEveryStoredLayout) {
  // The sm90 kernels have no PTX.
  const bool runs_sm90 = gpu_info().capability == 90 && std::getenv("CUDA_FORCE_PTX_JIT") == nullptr;
  const std::string fastest = runs_sm90 ? "sm90" : "sm80";
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const Layout& layout : kStoredLayouts) {
      for (const int tokens : {1, 300}) {
        const LayerData data(
            {.layer = {.experts = 4, .top_k = 2, .hidden = 136, .inter = 72, .format = format},
             .tokens = tokens,
             .layout = layout,
             .biases = Biases::both},
            device());
        const auto choice_within = [&](const std::string& back_end) -> std::string {
          try {
            const Plan plan(data.spec(), device(), {.max_tokens = tokens, .tactic = back_end});
            return std::string(plan.tactic_for(data.weights(), data.batch()));
          } catch (const Error& error) {
            return std::string("refused: ") + error.what();
          }
        };
        EXPECT_TRUE(choice_within("").starts_with(fastest + "."))
            << data.setup.describe() << ": the automatic choice is " << choice_within("");
        for (const std::string& back_end : std::set<std::string>{fastest, "sm80"}) {
          EXPECT_TRUE(choice_within(back_end).starts_with(back_end + "."))
              << data.setup.describe() << ": " << back_end << " " << choice_within(back_end);
        }
      }
    }
  }
}

MOEKIT_TEST_ON(FastBackEnds, Device::cuda());

}  // namespace
}  // namespace moekit::test
