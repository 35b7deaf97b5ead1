// Whatever a plan accepts, it launches within the limits of its card.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <thread>

#include "layer/integer.h"
#include "mock_gpu/machine.h"
#include "moekit/error.h"
#include "support/drawn_cases.h"
#include "support/training_data.h"

namespace moekit::test::mock {
namespace {

// From 1 to 2^bits, and as often small as large.
int pick_size(int bits) { return pick(1, 1 << pick(0, bits)); }

// With no memory behind the tensors, layers can be as large as real ones, and larger.
LayerCase draw_large_case() {
  LayerCase setup = one_in(2) ? draw_quantized_case() : draw_layer_case();
  LayerFields& layer = setup.layer;
  const auto width = [](int small) {
    return one_in(4) ? small : (16 << pick(0, 3)) * pick_size(one_in(8) ? 13 : 8);
  };
  layer.top_k = pick_size(5);
  layer.hidden = width(layer.hidden);
  layer.inter = width(layer.inter);
  constexpr std::int64_t kMostElements = std::int64_t{1} << 36;
  layer.experts = std::min<std::int64_t>(pick_size(12), kMostElements / layer.hidden / layer.inter);
  layer.identity_ids.first = layer.first_expert + layer.experts;
  setup.tokens = pick_size(15);
  setup.chunk_tokens = one_in(4) ? ceil_div(setup.tokens, 3) : kDefaultChunkTokens;
  setup.fence = Fence::allocation;
  return setup;
}

Device draw_card() { return Device::cuda(one_in(2) ? kH100 : pick(0, kTooOld - 1)); }

// Judges the calls that `run` makes of the runtime.
std::string fault_in_calls(Device device, const std::function<void()>& run) {
  const int before = current_device();
  take_calls();
  try {
    run();
  } catch (const std::exception& error) {
    return error.what();
  }
  const Calls calls = take_calls();
  if (calls.slow > 0) return "it allocated or waited";
  if (calls.launches.empty()) return "it launched nothing";
  if (current_device() != before) return "it left another card selected";
  for (const Launch& launch : calls.launches) {
    if (launch.device != device.index) return fmt::format("{} ran on another card", launch.kernel);
  }
  return "";
}

std::string fault_in_run(const Plan& plan, const LayerData& data) {
  const Buffer workspace(data.device, plan.workspace_bytes(data.setup.tokens));
  return fault_in_calls(data.device,
                        [&] { plan.run(data.weights(), data.batch(), {.workspace = workspace.data()}); });
}

bool accepts(const Plan& plan, const LayerData& data) {
  try {
    return !plan.tactic_for(data.weights(), data.batch()).empty();
  } catch (const Unsupported&) {
    return false;
  }
}

std::string described(const std::string& setup, Device device, std::string_view subject,
                      const std::string& fault) {
  if (fault.empty()) return "";
  return fmt::format("{}\n{}, {}: {}\n", setup, kCards.at(device.index).name, subject, fault);
}

TEST(Launches, OfEveryTacticThatAcceptsALayerAreWithinItsCardsLimits) {
  check_property([] {
    const LayerData data(draw_large_case(), draw_card());
    const auto plan_with = [&](const std::string& tactic, bool batch_invariant) {
      return Plan(data.spec(), data.device,
                  {.max_tokens = data.setup.tokens,
                   .chunk_tokens = data.setup.chunk_tokens,
                   .tactic = tactic,
                   .batch_invariant = batch_invariant});
    };
    std::string faults;
    const auto judge = [&](std::string_view subject, const Plan& plan) {
      faults += described(data.setup.describe(), data.device, subject, fault_in_run(plan, data));
    };
    judge("the plan's choice", plan_with("", false));
    if (const Plan plan = plan_with("", true); accepts(plan, data)) judge("batch-invariant", plan);
    for (const TacticInfo& tactic : list_tactics(data.spec(), data.device)) {
      if (tactic.refusal) continue;
      if (const Plan plan = plan_with(tactic.name, false); accepts(plan, data)) judge(tactic.name, plan);
    }
    return faults;
  });
}

TrainingCase draw_training_case() {
  TrainingCase setup{.call = draw_large_case(), .experts_last = one_in(3)};
  setup.call.output = Output::plain;
  // These have no gradients.
  setup.call.layer.transforms_inputs = setup.call.quantized.order = false;
  setup.call.quantized.pre_scale.reset();
  if (one_in(2)) setup.gate_up_rank = one_in(2) ? 8 << pick(0, 6) : pick_size(9);
  if (one_in(2)) setup.down_rank = one_in(2) ? setup.gate_up_rank : pick_size(9);
  if (one_in(3)) setup.wanted = pick(0, (1 << kParts) - 1) | 1 << kX;
  return setup;
}

TEST(Launches, OfTrainingAreWithinTheirCardsLimits) {
  check_property([] {
    const TrainingData data(draw_training_case(), draw_card());
    const Device device = data.layer.device;
    const std::int64_t tokens = data.setup.call.tokens;
    TrainingData gradients(data.setup, device);
    const TrainingPlan plan(
        data.layer.spec(), device,
        {.max_tokens = tokens, .max_rank = std::max(data.setup.gate_up_rank, data.setup.down_rank)});
    const Buffer saved(device, tokens * saved_bytes_per_token(plan.spec()));
    const Buffer workspace(
        device, std::max(plan.forward_workspace_bytes(tokens), plan.backward_workspace_bytes(tokens)));
    const Execution execution{.workspace = workspace.data()};
    return described(data.setup.describe(), device, "training", fault_in_calls(device, [&] {
                       plan.forward(data.layer.weights(), data.adapters(), data.layer.batch(), saved.data(),
                                    execution);
                       plan.backward(data.layer.weights(), data.adapters(), data.backward_batch(saved.data()),
                                     gradients.as_gradients(), execution);
                     }));
  });
}

// Each costs the host 3 to 4 µs.
TEST(Launches, AreAtMostThreeForALongBatchOfThinExperts) {
  const LayerCase setup{.layer = {.experts = 128, .top_k = 8, .hidden = 2048, .inter = 768},
                        .tokens = 4096,
                        .fence = Fence::allocation};
  for (const LayerCase& call : {setup, setup.in({Format::fp8, InputFormat::fp8_block}),
                                setup.in({Format::mxfp4, InputFormat::plain})}) {
    const LayerData data(call, Device::cuda(kH100));
    const Plan plan(data.spec(), data.device, {.max_tokens = call.tokens});
    const Buffer workspace(data.device, plan.workspace_bytes());
    take_calls();
    plan.run(data.weights(), data.batch(), {.workspace = workspace.data()});
    EXPECT_LE(take_calls().launches.size(), 3) << call.describe();
  }
}

TEST(Launches, NeedNoEarlierCallOnTheirThread) {
  const LayerData data({.layer = {.experts = 8, .top_k = 2, .hidden = 256, .inter = 128}, .tokens = 4},
                       Device::cuda(kH100));
  const Plan plan(data.spec(), data.device);
  const Buffer workspace(data.device, plan.workspace_bytes());
  std::thread([&] {
    const auto run = [&] { plan.run(data.weights(), data.batch(), {.workspace = workspace.data()}); };
    EXPECT_EQ(fault_in_calls(data.device, run), "");
  }).join();
}

}  // namespace
}  // namespace moekit::test::mock
