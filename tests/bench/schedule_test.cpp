#include "bench/schedule.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>

namespace moekit::bench {
namespace {

// An expert has three 64 × 32 matrices of bf16.
constexpr double kExpertBytes = 12'288;

Shape small_shape(std::int64_t ep = 1) {
  return resolve({.experts = 64, .top_k = 2, .hidden = 64, .inter = 32, .ep = ep});
}

TEST(Schedule, HasMoreRoutingsForFewerTokens) {
  for (const auto& [tokens, routings] : {std::pair{1, 16}, {8, 16}, {64, 4}, {512, 4}, {4096, 1}}) {
    const Schedule schedule = make_schedule(small_shape(), {.tokens = tokens});
    EXPECT_EQ(std::ssize(schedule.routings), routings);
    EXPECT_EQ(std::ssize(schedule.calls), routings);
    EXPECT_TRUE(routings == 1 || schedule.routings[0].ids != schedule.routings[1].ids);
  }
}

TEST(Schedule, CountsTheBytesOfTouchedExpertsOnly) {
  const Schedule schedule =
      make_schedule(small_shape(), {.tokens = 64, .routing = RoutingPattern({.hot = 1})});
  EXPECT_EQ(schedule.experts_touched, 2);
  EXPECT_EQ(schedule.bytes, 2 * kExpertBytes + 16'384);
  EXPECT_EQ(schedule.flops, 1'572'864);
}

TEST(Schedule, CountsScalesAndZeroPoints) {
  // Three matrices of 65,536 weights.
  const auto bytes = [](const std::string& format, const std::optional<std::string>& group = {},
                        bool zeros = false) {
    return resolve({.experts = 1,
                    .top_k = 1,
                    .hidden = 256,
                    .inter = 256,
                    .format = format,
                    .group_size = group,
                    .zero_points = zeros})
               .expert_bytes() /
           3;
  };
  EXPECT_EQ(bytes("fp8"), 65'536 + 16);
  EXPECT_EQ(bytes("fp8_channel"), 65'536 + 1024);
  EXPECT_EQ(bytes("mxfp8"), 65'536 + 2048);
  EXPECT_EQ(bytes("mxfp4"), 32'768 + 2048);
  EXPECT_EQ(bytes("nvfp4"), 32'768 + 4096 + 4);
  EXPECT_EQ(bytes("int4"), 32'768 + 1024);
  EXPECT_EQ(bytes("int4", "32", true), 32'768 + 4096 + 2048);
  EXPECT_EQ(bytes("int4", "row"), 32'768 + 512);
}

TEST(Schedule, AShardCountsItsOwnSlots) {
  const Schedule whole = make_schedule(small_shape(), {.tokens = 10'000});
  const Schedule shard = make_schedule(small_shape(4), {.tokens = 10'000});
  EXPECT_EQ(shard.experts_touched, 16);
  EXPECT_NEAR(shard.flops / whole.flops, 0.25, 0.015);
}

TEST(Schedule, EndsOnACallThatReachesTheShard) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const Schedule schedule = make_schedule(small_shape(8), {.tokens = 1, .seed = seed});
    const bool reaches = std::ranges::min(schedule.routings[schedule.calls.back().routing].ids) < 8;
    EXPECT_EQ(reaches, schedule.experts_touched > 0);
  }
}

RC_GTEST_PROP(Schedule, ReadsTwiceTheCacheBeforeItReturnsToACopy, ()) {
  const std::size_t cache = *rc::gen::inRange(1, 4'000'000);
  const Schedule schedule =
      make_schedule(small_shape(), {.tokens = *rc::gen::inRange(1, 1000), .cache_bytes = cache});
  RC_ASSERT(schedule.cold);
  const std::size_t count = schedule.calls.size();
  for (std::size_t call = 0; call < count; ++call) {
    std::size_t gap = 1;
    while (schedule.calls[(call + gap) % count].copy != schedule.calls[call].copy) ++gap;
    RC_ASSERT(static_cast<double>(gap) * schedule.experts_touched * kExpertBytes >=
              1.95 * static_cast<double>(cache));
  }
}

TEST(Schedule, SaysWhenTheWeightsCannotBeCold) {
  EXPECT_FALSE(make_schedule(small_shape(), {.tokens = 1, .cache_bytes = 1 << 30}).cold);
}

}  // namespace
}  // namespace moekit::bench
