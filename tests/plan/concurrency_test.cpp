// The build with TSan has only this test and the sources that it needs, so it uses nothing of support/.

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <random>

#include "layer/scalar.h"
#include "moekit/quantize.h"
#include "moekit/routing.h"
#include "moekit/training.h"
#include "plan/devices.h"
#include "plan/table.h"

namespace moekit::test {
namespace {

constexpr int kCallers = 4;
constexpr int kThreadsOfACall = 3;
constexpr LayerFields kLayer{.experts = 4, .top_k = 2, .hidden = 128, .inter = 128};

struct HostTensor {
  std::vector<std::uint8_t> bytes;
  MutableTensorView view;

  HostTensor(DType type, const std::vector<std::int64_t>& shape, unsigned seed = 0) {
    const TensorLayout layout(type, shape);
    bytes.resize(layout.elements() * size_of(type));
    view = {bytes.data(), layout};
    std::minstd_rand random(seed);
    std::uniform_real_distribution<float> values(-1, 1);
    for (std::int64_t index = 0; seed != 0 && index < layout.elements(); ++index) {
      store_float(bytes.data(), type, index, values(random));
    }
  }
};

// What each caller has to itself.
struct Call {
  HostTensor x, ids, weights, y;

  Call(int caller, int tokens)
      : x(DType::bf16, {tokens, kLayer.hidden}, caller + 1),
        ids(DType::int32, {tokens, kLayer.top_k}),
        weights(DType::fp32, {tokens, kLayer.top_k}),
        y(DType::bf16, {tokens, kLayer.hidden}) {
    route(Device::cpu(), Routing::method("renormalize", kLayer.top_k),
          {.logits = x.view.slice(1, 0, kLayer.experts), .topk_ids = ids.view, .topk_weights = weights.view},
          {});
  }

  [[nodiscard]] Batch batch() const { return {x.view, ids.view, weights.view, y.view}; }
};

class Concurrency : public testing::Test {
 protected:
  // Runs `work(caller, threads)` for all callers at once, and only then for each alone on one thread, so that
  // they also race for whatever is made on first use.
  template <typename Work>
  static void expect_the_same_as_alone(const Work& work) {
    std::vector<std::future<decltype(work(0, 0))>> together(kCallers);
    for (int caller = 0; caller < kCallers; ++caller) {
      together[caller] = std::async(std::launch::async, work, caller, kThreadsOfACall);
    }
    for (const auto& result : together) result.wait();
    for (int caller = 0; caller < kCallers; ++caller) {
      EXPECT_TRUE(together[caller].get() == work(caller, 1)) << "caller " << caller;
    }
  }

  static std::vector<std::uint8_t> output_of(const Plan& plan, const ExpertWeights& experts, int caller,
                                             int threads) {
    // Few tokens and many take different kernels.
    const Call call(caller, caller % 2 == 0 ? 3 : 40);
    const Buffer workspace(Device::cpu(), plan.workspace_bytes());
    plan.run(experts, call.batch(), {.workspace = workspace.data(), .threads = threads});
    EXPECT_NE(call.y.bytes, std::vector<std::uint8_t>(call.y.bytes.size()));
    return call.y.bytes;
  }

  const HostTensor gate_up{DType::bf16, {kLayer.experts, 2 * kLayer.inter, kLayer.hidden}, 100};
  const HostTensor down{DType::bf16, {kLayer.experts, kLayer.hidden, kLayer.inter}, 200};
  const ExpertWeights weights = ExpertWeights::fused({gate_up.view}, {down.view});
};

TEST_F(Concurrency, PlansOfEveryTacticShareTheirWeights) {
  expect_the_same_as_alone([&](int caller, int threads) {
    std::vector<std::vector<std::uint8_t>> outputs;
    for (const TacticInfo& tactic : list_tactics(LayerSpec(kLayer), Device::cpu())) {
      if (tactic.refusal) continue;
      const Plan plan(LayerSpec(kLayer), Device::cpu(), {.max_tokens = 64, .tactic = tactic.name});
      outputs.push_back(output_of(plan, weights, caller, threads));
    }
    return outputs;
  });
}

TEST_F(Concurrency, PlansLookUpOneTable) {
  const std::string path = testing::TempDir() + "moekit-concurrency-" + std::to_string(getpid()) + ".csv";
  const TableRow row{.key = {device_model(Device::cpu()), LayerKey::of(LayerSpec(kLayer), kLayer.experts), 8},
                     .first = {.kernel = "cpu.strided"},
                     .second = {.kernel = "cpu.strided"},
                     .time_us = 1};
  std::ofstream(path) << table_text({&row, 1});
  expect_the_same_as_alone([&](int caller, int /*threads*/) {
    const Plan plan(LayerSpec(kLayer), Device::cpu(), {.max_tokens = 64, .tables = {path}});
    const TacticChoice choice = plan.explain(weights, Call(caller, 8).batch());
    EXPECT_EQ(choice.origin, TacticOrigin::tuned);
    return choice.kernel;
  });
  std::filesystem::remove(path);
}

TEST_F(Concurrency, CallersQuantiseOneLayerAndRunIt) {
  expect_the_same_as_alone([&](int caller, int threads) {
    std::vector<std::vector<std::uint8_t>> outputs;
    for (const Format format : all_formats()) {
      if (!is_quantized(format)) continue;
      LayerFields fields = kLayer;
      fields.format = format;
      if (caller >= kCallers / 2 && format == Format::fp8) fields.input_format = InputFormat::fp8_block;
      const LayerSpec spec(fields);
      const QuantizedExperts experts = QuantizedExperts::quantize(spec, Device::cpu(), weights);
      outputs.push_back(
          output_of(Plan(spec, Device::cpu(), {.max_tokens = 64}), experts.weights(), caller, threads));
    }
    return outputs;
  });
}

TEST_F(Concurrency, CallersQuantiseAMatrixThatIsWorthThreads) {
  const HostTensor matrix(DType::bf16, {1, 256, 256}, 300);
  expect_the_same_as_alone([&](int /*caller*/, int threads) {
    // Its one scale comes from all the threads.
    QuantizedTensors result = quantized_layout(Format::fp8_tensor, matrix.view);
    std::vector<std::uint8_t> codes(result.weight.elements());
    float scale = 0;
    result.weight.data = codes.data();
    result.scales.data = &scale;
    quantize(Device::cpu(), Format::fp8_tensor, matrix.view, result, {.threads = threads});
    return std::pair(codes, scale);
  });
}

TEST_F(Concurrency, TrainingPlansShareTheirWeights) {
  expect_the_same_as_alone([&](int caller, int threads) {
    constexpr int kTokens = 40;
    const TrainingPlan plan(LayerSpec(kLayer), Device::cpu(), {.max_tokens = kTokens});
    const Call call(caller, kTokens);
    const Buffer saved(Device::cpu(), kTokens * saved_bytes_per_token(plan.spec()));
    const Buffer workspace(Device::cpu(), std::max(plan.forward_workspace_bytes(kTokens),
                                                   plan.backward_workspace_bytes(kTokens)));
    const Execution execution{.workspace = workspace.data(), .threads = threads};
    const HostTensor x_gradient(DType::bf16, {kTokens, kLayer.hidden});
    const HostTensor up_gradient(DType::bf16, {kLayer.experts, kLayer.inter, kLayer.hidden});
    const HostTensor down_gradient(DType::bf16, {kLayer.experts, kLayer.hidden, kLayer.inter});
    plan.forward(weights, {}, call.batch(), saved.data(), execution);
    plan.backward(weights, {}, {call.x.view, call.ids.view, call.weights.view, call.y.view, saved.data()},
                  {.x = x_gradient.view, .up = {up_gradient.view}, .down = {down_gradient.view}}, execution);
    return std::vector{call.y.bytes, x_gradient.bytes, up_gradient.bytes, down_gradient.bytes};
  });
}

}  // namespace
}  // namespace moekit::test
