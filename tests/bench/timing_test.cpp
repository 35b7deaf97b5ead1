#include "bench/timing.h"

#include <gtest/gtest.h>

namespace moekit::bench {
namespace {

Replay steady(double microseconds) {
  return [microseconds](int count) { return std::vector<double>(count, microseconds); };
}

TEST(Timing, AnOutlierMovesNeitherMedianNorSpread) {
  const Timing timing = summarize({11, 9, 1000, 10, 8});
  EXPECT_EQ(timing.median_us, 10);
  EXPECT_EQ(timing.spread, 0.2);
  EXPECT_EQ(summarize({1, 2}).median_us, 1.5);
  EXPECT_EQ(summarize({7}).spread, std::nullopt);
}

TEST(Timing, FillsTheDurationThoughTheFirstReplayWasSlow) {
  const Timing timing = time_replays(steady(500), 20'000, 100);
  EXPECT_EQ(timing.replays, 200);
  EXPECT_EQ(timing.median_us, 500);
}

TEST(Timing, SlowWorkGetsFewReplays) {
  EXPECT_EQ(time_replays(steady(150'000), 150'000, 100).replays, 3);
  EXPECT_EQ(time_replays(steady(2'000'000), 2'000'000, 100).replays, 1);
}

}  // namespace
}  // namespace moekit::bench
