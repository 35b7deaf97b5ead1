// Spreads a layer over the ranks of `mpirun -n 4`, each with tokens of its own, and checks their outputs.

#include <moekit/parallel.h>
#include <moekit/quantize.h>
#include <moekit/reference.h>

#include <cmath>
#include <iostream>
#include <random>
#include <vector>

namespace {

using moekit::DType;

constexpr int kTokens = 16;
constexpr int kExperts = 9;
constexpr int kTopK = 2;
constexpr int kHidden = 256;
constexpr int kInter = 128;

std::vector<float> normal_values(std::size_t count, float stddev, std::mt19937& random) {
  std::normal_distribution<float> normal(0, stddev);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

bool run_layer() {
  const moekit::Communicator ranks = moekit::Communicator::mpi({.timeout_s = 60});
  const moekit::Device device = moekit::Device::cpu();

  // Every rank describes the whole layer, and learns its own part of it.
  const moekit::LayerSpec whole({.experts = kExperts,
                                 .top_k = kTopK,
                                 .hidden = kHidden,
                                 .inter = kInter,
                                 .format = moekit::Format::fp32});
  const moekit::ParallelPlan plan(whole, ranks, device,
                                  {.tp = ranks.size() % 2 == 0 ? 2 : 1,
                                   .exchange = moekit::AllToAll{.chunks = 2},
                                   .plan = {.max_tokens = kTokens}});
  const moekit::Buffer workspace(device, plan.workspace_bytes());

  // These stand in for a mapped checkpoint, of which only the shard's bytes are read and copied.
  std::mt19937 random(1);
  const std::vector<float> gate_up =
      normal_values(kExperts * 2 * kInter * kHidden, 1 / std::sqrt(1.0F * kHidden), random);
  const std::vector<float> down =
      normal_values(kExperts * kHidden * kInter, 1 / std::sqrt(1.0F * kInter), random);
  const auto stored =
      moekit::ExpertWeights::fused({.weight = {gate_up.data(), DType::fp32, {kExperts, 2 * kInter, kHidden}}},
                                   {.weight = {down.data(), DType::fp32, {kExperts, kHidden, kInter}}});
  const moekit::Shard& shard = plan.shard();
  const auto own = moekit::QuantizedExperts::upload(shard.spec(), device, shard.cut(stored));

  random.seed(2 + ranks.rank());
  const std::vector<float> x = normal_values(kTokens * kHidden, 1, random);
  const std::vector<float> topk_weights(kTokens * kTopK, 1.0F / kTopK);
  std::vector<int> ids(kTokens * kTopK);
  for (int& id : ids) id = static_cast<int>(random() % kExperts);
  std::vector<float> y(x.size());
  const moekit::Batch batch{.x = {x.data(), DType::fp32, {kTokens, kHidden}},
                            .topk_ids = {ids.data(), DType::int32, {kTokens, kTopK}},
                            .topk_weights = {topk_weights.data(), DType::fp32, {kTokens, kTopK}},
                            .y = {y.data(), DType::fp32, {kTokens, kHidden}}};
  plan.run(own.weights(), batch, {.workspace = workspace.data(), .threads = 1});

  const auto tokens = moekit::reference::sample_tokens(kTokens, 4, /*seed=*/1);
  const auto expected = moekit::reference::expert_rows(whole, device, stored, batch, tokens);
  const double error = moekit::reference::worst_row_error(device, batch.y, tokens, expected);
  std::cout << "rank " << ranks.rank() << " holds " << shard.spec().describe() << ": error " << error << "\n";
  return error <= moekit::reference::error_limit(whole);
}

}  // namespace

int main() {
  try {
    return run_layer() ? 0 : 1;
  } catch (const moekit::Error& error) {
    std::cerr << error.what() << "\n";
    return 2;
  }
}
