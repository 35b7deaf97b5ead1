// Routes a few tokens, runs their experts on the best device, and checks the result against the reference.

#include <moekit/error.h>
#include <moekit/plan.h>
#include <moekit/reference.h>
#include <moekit/routing.h>

#include <cmath>
#include <iostream>
#include <random>

namespace {

using moekit::DType;

constexpr int kTokens = 16;
constexpr int kExperts = 8;
constexpr int kTopK = 2;
constexpr int kHidden = 256;
constexpr int kInter = 128;

// moekit works on views of the caller's memory. This stands in for an engine's own tensors.
struct Tensor {
  moekit::Buffer memory;
  moekit::MutableTensorView view;

  Tensor(moekit::Device device, DType type, std::initializer_list<std::int64_t> shape)
      : memory(device, moekit::TensorLayout(type, shape).elements() * moekit::size_of(type)),
        view(memory.data(), type, shape) {}
};

Tensor random_tensor(moekit::Device device, std::initializer_list<std::int64_t> shape, std::mt19937& random) {
  Tensor tensor(device, DType::fp32, shape);
  std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(std::rbegin(shape)[0])));
  std::vector<float> values(tensor.view.elements());
  for (float& value : values) value = normal(random);
  tensor.memory.upload(values.data(), tensor.memory.size());
  return tensor;
}

bool run_layer(moekit::Device device) {
  std::mt19937 random(1);
  const Tensor gate_up = random_tensor(device, {kExperts, 2 * kInter, kHidden}, random);
  const Tensor down = random_tensor(device, {kExperts, kHidden, kInter}, random);
  const Tensor x = random_tensor(device, {kTokens, kHidden}, random);
  const Tensor logits = random_tensor(device, {kTokens, kExperts}, random);
  const Tensor ids(device, DType::int32, {kTokens, kTopK});
  const Tensor topk_weights(device, DType::fp32, {kTokens, kTopK});
  const Tensor y(device, DType::fp32, {kTokens, kHidden});

  // Describe and plan, once.
  const moekit::LayerSpec spec({.experts = kExperts,
                                .top_k = kTopK,
                                .hidden = kHidden,
                                .inter = kInter,
                                .activation = moekit::Activation::parse("swiglu"),
                                .format = moekit::Format::fp32});
  const moekit::Routing routing = moekit::Routing::method("renormalize", kTopK);
  const moekit::Plan plan(spec, device, {.max_tokens = kTokens});
  const moekit::Buffer workspace(device, plan.workspace_bytes());

  // Run, as often as needed. These calls allocate nothing and do not wait for a GPU.
  const moekit::Execution execution{.workspace = workspace.data()};
  const auto weights = moekit::ExpertWeights::fused({.weight = gate_up.view}, {.weight = down.view});
  const moekit::Batch batch{
      .x = x.view, .topk_ids = ids.view, .topk_weights = topk_weights.view, .y = y.view};
  moekit::route(device, routing,
                {.logits = logits.view, .topk_ids = ids.view, .topk_weights = topk_weights.view}, execution);
  const std::string_view tactic = plan.run(weights, batch, execution);

  const auto tokens = moekit::reference::sample_tokens(kTokens, 4, /*seed=*/1);
  const auto expected = moekit::reference::expert_rows(spec, device, weights, batch, tokens);
  const double error = moekit::reference::worst_row_error(device, y.view, tokens, expected);
  std::cout << spec.describe() << ": ran " << tactic << ", error " << error << "\n";
  return error <= moekit::reference::error_limit(spec);
}

}  // namespace

int main() {
  try {
    return run_layer(moekit::Device::best()) ? 0 : 1;
  } catch (const moekit::Error& error) {
    std::cerr << error.what() << "\n";
    return 2;
  }
}
