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

TEST_P(Graphs, ReplayQuantisedLayers) {
  using enum InputFormat;
  for (const Scheme& scheme : std::vector<Scheme>{{Format::fp8, fp8_block},
                                                  {Format::fp8_tensor, fp8_static},
                                                  {Format::mxfp4, plain},
                                                  {Format::nvfp4, nvfp4},
                                                  {Format::int4, fp8_token}}) {
    for (const int tokens : {2, 150}) {
      check_replays(
          LayerCase{.layer = {.experts = 6, .top_k = 2, .hidden = 160, .inter = 96}, .tokens = tokens}.in(
              scheme));
    }
  }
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

// A long sort's blocks meet at the plan's counters, which each call must leave ready for one of any length.
TEST_P(Graphs, LongSortsOfOtherLengthsFollowEachOther) {
  constexpr int kMostTokens = 9000;
  std::deque<std::pair<LayerData, Expected>> calls;
  for (const int tokens : {1537, kMostTokens, 300, 2500}) {
    const LayerData inputs =
        LayerData::drawn({.layer = {.experts = 40, .top_k = 4, .hidden = 32, .inter = 16},
                          .tokens = tokens,
                          .routes = Routes::scattered});
    calls.emplace_back(inputs.copy_on(device()), expected_of(inputs));
  }
  const auto judge = [&](const Plan& plan) {
    const Region workspace(device(), plan.workspace_bytes());
    const auto replay = capture_graph([&](void* stream) {
      for (const auto& [data, expected] : calls)
        plan.run(data.weights(), data.batch(), {.workspace = workspace.data(), .stream = stream});
    });
    replay();
    for (auto& [data, expected] : calls) data.reset_output(kNanPoison);
    replay();
    std::string faults;
    for (const auto& [data, expected] : calls) faults += fault_in_output(data, expected);
    return faults;
  };
  judge_tactics(calls.front().first, judge, kMostTokens);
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

// The other tests skip a tactic that refuses, so they would pass if every case fell to the general kernel.
class FastBackEnds : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (std::getenv("CUDA_FORCE_PTX_JIT") != nullptr) GTEST_SKIP() << "the sm90 kernels have no PTX to load";
  }

  static void expect_accepted(LayerCase setup) {
    setup.biases = Biases::both;
    for (const int tokens : {1, 300}) {
      setup.tokens = tokens;
      const LayerData data(setup, device());
      const std::string fastest = gpu_info().capability == 90 ? "sm90" : "sm80";
      const std::string automatic = choice_within("", data);
      EXPECT_TRUE(automatic.starts_with(fastest + ".") || automatic.starts_with("decode."))
          << setup.describe() << ": the automatic choice is " << automatic;
      for (const std::string& back_end : std::set<std::string>{fastest, "sm80"}) {
        EXPECT_TRUE(choice_within(back_end, data).starts_with(back_end + "."))
            << setup.describe() << ": " << back_end << " " << choice_within(back_end, data);
      }
    }
  }

  static std::string choice_within(const std::string& back_end, const LayerData& data) {
    try {
      const Plan plan(data.spec(), device(), {.max_tokens = data.setup.tokens, .tactic = back_end});
      return std::string(plan.tactic_for(data.weights(), data.batch()));
    } catch (const Error& error) {
      return std::string("refused: ") + error.what();
    }
  }
};

TEST_P(FastBackEnds, AcceptAligned16BitCasesInEveryStoredLayout) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const Layout& layout : kStoredLayouts) {
      expect_accepted({.layer = {.experts = 4, .top_k = 2, .hidden = 136, .inter = 72, .format = format},
                       .layout = layout});
    }
  }
}

TEST_P(FastBackEnds, AcceptEveryQuantisedFormat) {
  for (const Scheme& scheme : all_schemes()) {
    for (const DType io_type : {DType::bf16, DType::fp16}) {
      for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[2], kSeparateLayout}) {
        const int inter = layout.separate ? 352 : 192;
        expect_accepted(
            LayerCase{.layer = {.experts = 4, .top_k = 2, .hidden = 320, .inter = inter}, .layout = layout}
                .in(scheme, io_type));
      }
    }
  }
}

TEST_P(FastBackEnds, AcceptInt4AsCheckpointsHaveIt) {
  for (const int group : {32, 64, 128, ScaleGrid::kWhole}) {
    expect_accepted({.layer = {.experts = 4,
                               .top_k = 2,
                               .hidden = 256,
                               .inter = 192,
                               .format = Format::int4,
                               .transforms_inputs = true},
                     .quantized = {.grid = ScaleGrid{1, group},
                                   .scale_type = DType::fp16,
                                   .zero_points = true,
                                   .order = true,
                                   .pre_scale = DType::fp16}});
  }
}

TEST_P(FastBackEnds, MultiplyFp8ByFp8OnHopper) {
  if (gpu_info().capability != 90) GTEST_SKIP() << "only the sm90 back end uses FP8 tensor cores";
  for (const Scheme& scheme : std::vector<Scheme>{{Format::fp8, InputFormat::fp8_block},
                                                  {Format::fp8_tensor, InputFormat::fp8_static},
                                                  {Format::fp8_channel, InputFormat::fp8_token}}) {
    const LayerData data(
        LayerCase{.layer = {.experts = 4, .top_k = 2, .hidden = 256, .inter = 128}, .tokens = 2000}.in(
            scheme),
        device());
    EXPECT_TRUE(choice_within("", data).ends_with(" as fp8_e4m3)")) << choice_within("", data);
  }
}

MOEKIT_TEST_ON(FastBackEnds, Device::cuda());

}  // namespace
}  // namespace moekit::test
