#pragma once

#include <cstdint>
#include <vector>

#include "moekit/device.h"
#include "moekit/tensor.h"

// Seeded inputs for benchmarks and tests. No result depends on the number of threads.
namespace moekit::bench {

// Fills a float tensor on `device` with normal values of mean 0, and waits. Any strides will do, and
// memory between the elements is left alone. The CPU and a GPU draw the same values.
void fill_normal(Device device, const MutableTensorView& tensor, std::uint64_t seed, float stddev);

struct RoutingDraw {
  std::int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  std::uint64_t seed = 0;
  // The chance that a token takes the hot experts, 0 … top_k − 1. The other tokens draw uniformly.
  double hot_share = 0;
  // Above 0, the chance of the i-th expert of a seeded order is in proportion to i^−zipf_exponent.
  double zipf_exponent = 0;
  // Above 0, slots are dealt out in turn: evenly over the experts, and over shards of this many of them.
  int balanced_over = 0;
};

// In host memory, each [tokens, top_k].
struct RandomRouting {
  // Distinct for each token.
  std::vector<std::int32_t> ids;
  // Positive, with a sum of 1 for each token.
  std::vector<float> weights;
};

RandomRouting random_routing(const RoutingDraw& draw);

// Random weights for ids that were not drawn.
RandomRouting with_random_weights(std::vector<std::int32_t> ids, int top_k, std::uint64_t seed);

// A seed for the `stream`-th independent use of `seed`.
std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t stream);

}  // namespace moekit::bench
