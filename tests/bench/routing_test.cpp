#include "bench/routing.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <functional>
#include <set>

namespace moekit::bench {
namespace {

Shape shape_of(int experts, int top_k, int ep = 1) {
  return resolve({.experts = experts, .top_k = top_k, .hidden = 8, .inter = 8, .ep = ep});
}

// The slots of each `group` adjacent experts.
std::vector<int> loads(const RandomRouting& routing, int experts, int group = 1) {
  std::vector<int> counts(experts / group);
  for (const std::int32_t id : routing.ids) ++counts.at(id / group);
  return counts;
}

RC_GTEST_PROP(RoutingPattern, ATokensExpertsAreDistinct, ()) {
  const int experts = *rc::gen::inRange(1, 40);
  const int top_k = *rc::gen::inRange(1, std::min(experts, kMaxTopK) + 1);
  const RoutingPattern pattern(*rc::gen::element(RoutingRequest{.kind = "balanced"},
                                                 RoutingRequest{.zipf = 0.8}, RoutingRequest{.zipf = 4}));
  const RandomRouting routing =
      pattern.draw(shape_of(experts, top_k), {.tokens = 20, .seed = *rc::gen::arbitrary<std::uint64_t>()});
  for (auto token = routing.ids.begin(); token != routing.ids.end(); token += top_k) {
    const std::set<int> ids(token, token + top_k);
    RC_ASSERT(std::ssize(ids) == top_k && *ids.begin() >= 0 && *ids.rbegin() < experts);
  }
}

RC_GTEST_PROP(RoutingPattern, BalancedLoadsDifferByAtMostOneSlot, ()) {
  const RandomRouting routing = RoutingPattern({.kind = "balanced"})
                                    .draw(shape_of(24, 3, 4), {.tokens = *rc::gen::inRange(1, 50),
                                                               .seed = *rc::gen::arbitrary<std::uint64_t>()});
  for (const int group : {1, 6}) {
    const auto [least, most] = std::ranges::minmax(loads(routing, 24, group));
    RC_ASSERT(most - least <= 1);
  }
}

TEST(RoutingPattern, ZipfDrawsWithoutReplacement) {
  // With chances of 6, 3 and 2 in 11, these are the chances to be among the first two drawn.
  const std::vector<double> expected = {115.0 / 132, 109.0 / 165, 103.0 / 220};
  std::vector<int> counts = loads(RoutingPattern({.zipf = 1}).draw(shape_of(3, 2), {.tokens = 30'000}), 3);
  std::ranges::sort(counts, std::greater());
  for (int rank = 0; rank < 3; ++rank) EXPECT_NEAR(counts[rank] / 30'000.0, expected[rank], 0.01);
}

TEST(RoutingPattern, TheBusiestShardTradesPlacesWithTheFirst) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const auto shards = [&](bool busiest) {
      return loads(
          RoutingPattern({.busiest_shard = busiest}).draw(shape_of(64, 8, 8), {.tokens = 1, .seed = seed}),
          64, 8);
    };
    EXPECT_EQ(shards(true).front(), std::ranges::max(shards(false)));
    EXPECT_TRUE(std::ranges::is_permutation(shards(true), shards(false)));
  }
}

}  // namespace
}  // namespace moekit::bench
