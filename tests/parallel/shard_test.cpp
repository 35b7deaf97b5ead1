#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "moekit/parallel.h"
#include "moekit/reference.h"
#include "parallel/even_runs.h"
#include "parallel/watchdog.h"
#include "support/layer_data.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

// The reference's rows for the whole layer, against the sum of its rows for each shard.
double error_of_shards(const LayerCase& setup, int tp, int ep) {
  const LayerData data = LayerData::drawn(setup);
  std::vector<std::int64_t> tokens(setup.tokens);
  std::iota(tokens.begin(), tokens.end(), 0);
  const auto rows_of = [&](const LayerSpec& spec, const ExpertWeights& weights) {
    return reference::expert_rows(spec, Device::cpu(), weights, data.batch(), tokens);
  };
  const std::vector<double> whole = rows_of(data.spec(), data.weights());
  std::vector<double> sum(whole.size());
  for (int rank = 0; rank < tp * ep; ++rank) {
    const Shard shard(data.spec(), {tp, ep, rank});
    std::ranges::transform(sum, rows_of(shard.spec(), shard.cut(data.weights())), sum.begin(), std::plus());
  }
  const Tensor y = Tensor::of(Device::cpu(), DType::fp32, {setup.tokens, setup.layer.hidden}, sum);
  return reference::worst_row_error(Device::cpu(), y.view, tokens, whole);
}

TEST(Shard, TheFirstRanksHoldMore) {
  const LayerSpec whole({.experts = 257, .top_k = 9, .hidden = 64, .inter = 150, .first_expert = 10});
  std::vector<std::array<int, 4>> parts;
  for (const int rank : {0, 1, 2, 7}) {
    const Shard shard(whole, {.tp = 2, .ep = 4, .rank = rank});
    parts.push_back(
        {shard.spec()->first_expert, shard.spec()->experts, shard.first_inter(), shard.spec()->inter});
  }
  const std::vector<std::array<int, 4>> expected = {
      {10, 65, 0, 96}, {10, 65, 96, 54}, {75, 64, 0, 96}, {203, 64, 96, 54}};
  EXPECT_EQ(parts, expected);
}

TEST(Shard, SumsToTheWholeInEveryFormatThoughItCutsBlocksOfScales) {
  for (const Format format : all_formats()) {
    LayerCase setup{
        .layer = {.experts = 5, .top_k = 2, .hidden = 32, .inter = 384}, .tokens = 3, .biases = Biases::both};
    setup.layer.format = format;
    if (is_quantized(format)) setup.layer.io_type = DType::fp32;
    setup.layer.transforms_inputs = format == Format::int4;
    if (format == Format::int4) setup.quantized = {.zero_points = true, .pre_scale = DType::fp32};
    for (const auto& [tp, ep] : {std::pair{2, 1}, {8, 1}, {4, 2}, {1, 4}}) {
      EXPECT_LT(error_of_shards(setup, tp, ep), reference::error_limit(LayerSpec(setup.layer)))
          << setup.describe() << " on TP " << tp << " EP " << ep;
    }
  }
}

TEST(Shard, CutsEveryLayoutAndAnOddLastSlice) {
  for (const Layout& layout : all_layouts()) {
    const LayerCase setup{
        .layer = {.experts = 3, .top_k = 2, .hidden = 24, .inter = 97, .format = Format::fp32},
        .tokens = 3,
        .layout = layout,
        .biases = Biases::both};
    EXPECT_LT(error_of_shards(setup, 4, 2), 1e-5) << setup.describe();
  }
}

TEST(Shard, RefusesWhatCannotBeCut) {
  const LayerCase setup{.layer = {.experts = 4,
                                  .top_k = 2,
                                  .hidden = 32,
                                  .inter = 64,
                                  .format = Format::int4,
                                  .transforms_inputs = true},
                        .quantized = {.order = true}};
  const LayerData data = LayerData::drawn(setup);
  EXPECT_TRUE(refuses([&] { Shard(data.spec(), {.tp = 4}); }, "64 allows a tp of 2, got 4"));
  EXPECT_TRUE(refuses([&] { Shard(data.spec(), {.ep = 5}); }, "each rank must hold an expert"));
  EXPECT_TRUE(refuses([&] { Shard(data.spec(), {.ep = 2, .rank = 2}); }, "the rank must be from 0 to 1"));
  const Shard shard(data.spec(), {.ep = 2});
  EXPECT_TRUE(
      refuses([&] { static_cast<void>(shard.cut(shard.cut(data.weights()))); }, "must be [4, 64, 16]"));
  EXPECT_THROW(static_cast<void>(Shard(data.spec(), {.tp = 2}).cut(data.weights())), Unsupported);
}

TEST(EvenRuns, EachIndexIsInItsOwnPart) {
  for (int count = 0; count < 70; ++count) {
    for (int parts = 1; parts < 70; ++parts) {
      const parallel::EvenRuns runs{count, parts};
      ASSERT_EQ(runs.start(parts), count);
      ASSERT_LE(runs.length(0) - runs.length(parts - 1), 1);
      ASSERT_EQ(runs.part_of(count), -1);
      for (int part = 0; part < parts; ++part) {
        for (auto index = runs.start(part); index < runs.start(part + 1); ++index)
          ASSERT_EQ(runs.part_of(index), part);
      }
    }
  }
}

TEST(Watchdog, EndsTheProcessOnlyWhenTheSameWorkStalls) {
  using parallel::Watchdog;
  const auto work = [](bool moves_on) {
    int flag = Watchdog::kBegun;
    {
      const Watchdog watchdog({&flag, 1}, 0.2, "it stalled");
      for (int step = 0; step < (moves_on ? 50 : 3000); ++step) {
        if (moves_on) Watchdog::set(flag, Watchdog::kBegun);
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
    std::_Exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(work(false), testing::ExitedWithCode(1), "moekit: it stalled");
  EXPECT_EXIT(work(true), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace moekit::test
