#include <gmock/gmock.h>

#include <cstdlib>

#include "cpu/exact_quantized_product.h"
#include "cpu/targets_here.h"
#include "moekit/error.h"
#include "moekit/reference.h"
#include "support/faults.h"

namespace moekit::test {
namespace {

std::string tactic_of(cpu::Target target) { return "cpu." + std::string(name_of(target)); }

std::vector<double> output_of(const Plan& plan, LayerData& data, std::int64_t tokens_per_call, int threads) {
  data.reset_output(kNanPoison);
  const Buffer workspace(Device::cpu(), plan.workspace_bytes());
  for (std::int64_t first = 0; first < data.setup.tokens; first += tokens_per_call) {
    plan.run(data.weights(), data.batch().slice(first, tokens_per_call),
             {.workspace = workspace.data(), .threads = threads});
  }
  return data.y.values();
}

TEST(CpuBackend, ChoosesTheWidestTargetForEveryStoredLayout) {
  const char* named = std::getenv("MOEKIT_TEST_BEST_TACTIC");
  const std::string best = named != nullptr ? named : tactic_of(targets_here().front());
  for (const Layout& layout : kStoredLayouts) {
    const LayerData data(
        {.layer = {.experts = 2, .top_k = 1, .hidden = 9, .inter = 5}, .tokens = 1, .layout = layout},
        Device::cpu());
    EXPECT_EQ(Plan(data.spec(), data.device).tactic_for(data.weights(), data.batch()), best) << layout.name;
  }
}

TEST(CpuBackend, RefusesATargetThatTheProcessorLacks) {
  const LayerSpec spec({.experts = 2, .top_k = 1, .hidden = 8, .inter = 8});
  for (const cpu::Target target : cpu::all_targets()) {
    const auto plan = [&] { const Plan made(spec, Device::cpu(), {.tactic = tactic_of(target)}); };
    if (const auto reason = cpu::why_unavailable(target)) {
      EXPECT_THAT(plan, testing::ThrowsMessage<Unsupported>(testing::HasSubstr(std::string(*reason))));
    } else {
      EXPECT_NO_THROW(plan());
    }
  }
}

TEST(CpuBackend, NamesTheSlowerKernelForOtherStrides) {
  LayerData data =
      LayerData::drawn({.layer = {.experts = 2, .top_k = 2, .hidden = 40, .inter = 70}, .tokens = 7});
  // Every second inner unit, which leaves the down projection with no stride of 1.
  ExpertWeights weights = data.weights();
  weights.gate.weight = weights.gate.weight.slice(1, 0, 35, 2);
  weights.up.weight = weights.up.weight.slice(1, 0, 35, 2);
  weights.down.weight = weights.down.weight.slice(2, 0, 35, 2);
  const LayerSpec spec({.experts = 2, .top_k = 2, .hidden = 40, .inter = 35});
  const Plan plan(spec, data.device, {.max_tokens = 7});
  const Buffer workspace(data.device, plan.workspace_bytes());

  EXPECT_EQ(plan.run(weights, data.batch(), {.workspace = workspace.data()}), "cpu.strided");
  const std::vector<std::int64_t> tokens{0, 1, 2, 3, 4, 5, 6};
  EXPECT_EQ(fault_in_output(
                data.y, {tokens, reference::expert_rows(spec, data.device, weights, data.batch(), tokens)},
                reference::error_limit(spec)),
            "");

  const Plan fast(spec, data.device, {.tactic = tactic_of(cpu::best_target())});
  EXPECT_THAT([&] { return fast.tactic_for(weights, data.batch()); },
              testing::ThrowsMessage<Unsupported>(testing::HasSubstr("cpu.strided")));
}

void expect_the_same_bits_however_cut(const LayerCase& setup) {
  LayerData data = LayerData::drawn(setup);
  for (const cpu::Target target : targets_here()) {
    SCOPED_TRACE(tactic_of(target) + ", " + setup.describe());
    const Plan plan(data.spec(), data.device, {.max_tokens = 15, .tactic = tactic_of(target)});
    const std::vector<double> whole = output_of(plan, data, 15, 1);
    EXPECT_EQ(output_of(plan, data, 15, 7), whole);
    EXPECT_EQ(output_of(plan, data, 5, 2), whole);
    EXPECT_EQ(output_of(plan, data, 1, 2), whole);
  }
}

// In fp32, where no later rounding hides a change in the order of a sum.
TEST(CpuBackend, ATokensBitsDependOnNeitherTheThreadsNorTheBatch) {
  for (const Layout& layout : kStoredLayouts) {
    expect_the_same_bits_however_cut(
        {.layer = {.experts = 2, .top_k = 2, .hidden = 840, .inter = 20, .format = Format::fp32},
         .tokens = 15,
         .layout = layout,
         .biases = Biases::both});
  }
}

// A few tokens decode weights in registers, and more expand them first.
TEST(CpuBackend, QuantisedBitsDependOnNeitherTheThreadsNorTheBatch) {
  const LayerCase setup{.layer = {.experts = 2, .top_k = 2, .hidden = 840, .inter = 32}, .tokens = 15};
  for (const Format format : quantized_formats()) {
    expect_the_same_bits_however_cut(setup.in({format, input_formats_for(format).back()}, DType::fp32));
  }
}

TEST(CpuBackend, AnInputOrderOutsideTheRowGivesNan) {
  LayerCase setup{.layer = {.experts = 1, .top_k = 1, .hidden = 32, .inter = 32, .transforms_inputs = true},
                  .tokens = 1,
                  .quantized = {.order = true}};
  LayerData data = LayerData::drawn(setup.in({Format::int4, InputFormat::plain}));
  const Plan plan(data.spec(), data.device, {.max_tokens = 1});
  const Buffer workspace(data.device, plan.workspace_bytes());
  for (const std::int32_t outside : {-1, 32}) {
    ExpertWeights weights = data.weights();
    weights.gate_up_input.order = {&outside, DType::int32, {1, 32}, {0, 0}};
    data.y.fill(0);
    plan.run(weights, data.batch(), {.workspace = workspace.data()});
    EXPECT_THAT(data.y.values(), testing::Each(testing::IsNan()));
  }
}

}  // namespace
}  // namespace moekit::test
