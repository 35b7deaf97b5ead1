#include <gmock/gmock.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "bench/tune_race.h"
#include "bench/tune_search.h"

namespace moekit::bench {
namespace {

using testing::HasSubstr;

Shape small_shape(int routed_ids = 4) {
  return {.spec = LayerSpec({.experts = 4, .top_k = 2, .hidden = 256, .inter = 128}),
          .routed_ids = routed_ids};
}

const TuneOptions kQuick{.duration_ms = 1, .threads = 1};

const Attempt& attempt_of(const BucketResult& result, const std::string& tactic) {
  return *std::ranges::find(result.attempts, tactic, &Attempt::tactic);
}

void zero_rows(const MutableTensorView& y) { std::memset(y.data, 0, y.elements() * size_of(y.dtype)); }

TacticSearch::Run honest(const Shape& shape) {
  const auto plan = std::make_shared<Plan>(shape.spec, Device::cpu(), PlanOptions{.max_tokens = 512});
  return [plan](const ExpertWeights& weights, const Batch& batch, const Execution& execution) {
    plan->run(weights, batch, execution);
  };
}

// In the shard, nearly every row of the output is rightly zero.
TEST(TacticSearch, DropsFastTacticsThatAreWrong) {
  for (const Shape& shape : {small_shape(), small_shape(4096)}) {
    TacticSearch search(shape, {1, 64}, kQuick);
    search.add("planted.zeros", [](const auto&, const Batch& batch, const auto&) { zero_rows(batch.y); });
    search.add("planted.idle", [](const auto&, const auto&, const auto&) {});
    search.add("planted.last_row",
               [run = honest(shape)](const auto& weights, const Batch& batch, const auto& execution) {
                 run(weights, batch, execution);
                 zero_rows(batch.y.slice(0, batch.tokens() - 1, 1));
               });
    for (const int tokens : {1, 64}) {
      const BucketResult result = search.search(tokens);
      ASSERT_NE(result.winner(), nullptr);
      EXPECT_THAT(result.winner()->tactic, testing::StartsWith("cpu."));
      EXPECT_EQ(attempt_of(result, "planted.zeros").reason, "its error is 1, and the limit is 0.01");
      for (const char* tactic : {"planted.zeros", "planted.idle", "planted.last_row"}) {
        EXPECT_EQ(attempt_of(result, tactic).outcome, Outcome::failed) << tactic;
        EXPECT_FALSE(attempt_of(result, tactic).timing);
      }
    }
  }
}

TEST(TacticSearch, DropsAWinnerThatIsRightOnlyOnce) {
  const Shape shape = small_shape();
  TacticSearch search(shape, {2}, {.duration_ms = 1000, .threads = 1});
  int calls = 0;
  search.add("planted.once",
             [&, run = honest(shape)](const auto& weights, const Batch& batch, const auto& execution) {
               if (calls++ == 0) run(weights, batch, execution);
             });
  const BucketResult result = search.search(2);
  EXPECT_EQ(attempt_of(result, "planted.once").outcome, Outcome::failed);
  EXPECT_THAT(result.winner()->tactic, testing::StartsWith("cpu."));
}

TEST(TacticSearch, RunsASlowTacticOnce) {
  const Shape shape = small_shape();
  TacticSearch search(shape, {1, 2, 4}, kQuick);
  int calls = 0;
  search.add("planted.slow",
             [&, run = honest(shape)](const auto& weights, const Batch& batch, const auto& execution) {
               ++calls;
               std::this_thread::sleep_for(std::chrono::seconds(1));
               run(weights, batch, execution);
             });
  EXPECT_EQ(attempt_of(search.search(1), "planted.slow").outcome, Outcome::screened);
  for (const int tokens : {2, 4}) {
    const BucketResult result = search.search(tokens);
    EXPECT_THAT(attempt_of(result, "planted.slow").reason, HasSubstr("at 1 tokens"));
    EXPECT_GE(result.cost_model_ratio(), 1);
  }
  EXPECT_EQ(calls, 1);
}

TEST(TacticSearch, AShardGetsItsPartOfTheRouting) {
  const double whole = TacticSearch(small_shape(), {512}, kQuick).search(512).flops;
  EXPECT_EQ(whole, 512 * 2 * 6.0 * 256 * 128);
  EXPECT_NEAR(TacticSearch(small_shape(16), {512}, kQuick).search(512).flops / whole, 0.25, 0.05);
}

// Each replay slows the device by 1%, so that timing them one after the other would favour the first.
TEST(Race, ADriftingClockPicksNoWinner) {
  double slowdown = 1;
  const auto runner = [&](double time_us, bool stays = false) {
    const Replay replay = [&slowdown, time_us](int count) {
      std::vector<double> samples(count);
      for (double& sample : samples) sample = time_us * (slowdown *= 1.01);
      return samples;
    };
    return Runner{replay, time_us, stays};
  };
  const std::vector<Runner> runners = {runner(1020), runner(1000), runner(1400), runner(1400, true)};
  const std::vector<RunnerTime> times = race(runners, 6);
  EXPECT_LT(times[1].timing.median_us, times[0].timing.median_us);
  EXPECT_EQ(times[0].timing.replays, times[1].timing.replays);
  EXPECT_EQ(times[2].timing.replays, 1);
  EXPECT_FALSE(times[2].finished);
  EXPECT_EQ(times[3].timing.replays, times[1].timing.replays);
}

}  // namespace
}  // namespace moekit::bench
