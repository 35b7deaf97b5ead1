#include <gmock/gmock.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "bench/unallocated.h"
#include "moekit/plan.h"
#include "plan/devices.h"
#include "plan/table.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

namespace fs = std::filesystem;
using testing::FieldsAre;
using testing::HasSubstr;

constexpr LayerFields kLayer{.experts = 4, .top_k = 2, .hidden = 64, .inter = 32};
// The cost model takes it only for weights that no other tactic reads.
constexpr const char* kUnusual = "cpu.strided";

class TunedPlan : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder); }
  void TearDown() override {
    fs::remove_all(folder);
    unsetenv("MOEKIT_TABLES");
  }

  static TableRow row(const std::string& kernel, double time_us, int tokens = 8, int total_experts = 4) {
    return {.key = {device_model(Device::cpu()), LayerKey::of(LayerSpec(kLayer), total_experts), tokens},
            .first = {.kernel = kernel},
            .second = {.kernel = kernel},
            .time_us = time_us};
  }

  std::string table(const std::string& name, const std::vector<TableRow>& rows) const {
    std::ofstream(folder / name) << table_text(rows);
    return folder / name;
  }

  TacticChoice choice(const PlanOptions& options, int tokens = 8, const LayerFields& fields = kLayer) const {
    const bench::Shape shape{.spec = LayerSpec(fields)};
    ExpertWeights weights = bench::unallocated_weights(shape, Device::cpu());
    if (scattered) weights.down.weight.strides = {4096, 64, 2};
    return Plan(shape.spec, Device::cpu(), options)
        .explain(weights, bench::unallocated_batch(shape.spec, tokens));
  }

  fs::path folder = fs::path(testing::TempDir()) / ("moekit-tables-" + std::to_string(getpid()));
  bool scattered = false;
  std::string usual = choice({}).kernel;
};

TEST_F(TunedPlan, ARowServesItsBucketOnly) {
  const PlanOptions options{.tables = {table("a.csv", {row(kUnusual, 3)})}};
  for (const int tokens : {5, 8}) {
    EXPECT_THAT(choice(options, tokens), FieldsAre(kUnusual, TacticOrigin::tuned, HasSubstr("a.csv:2")));
  }
  for (const int tokens : {4, 9}) {
    EXPECT_THAT(choice(options, tokens),
                FieldsAre(usual, TacticOrigin::cost_model, HasSubstr("no table has a row")));
  }
}

TEST_F(TunedPlan, ABatchInvariantPlanTakesOnlyRowsThatKeepItsBits) {
  const PlanOptions options{.tables = {table("a.csv", {row(kUnusual, 3), row(usual, 3, 16)})},
                            .batch_invariant = true};
  EXPECT_THAT(choice(options, 8), FieldsAre(usual, TacticOrigin::cost_model, HasSubstr("does not round as")));
  EXPECT_THAT(choice(options, 16), FieldsAre(usual, TacticOrigin::tuned, HasSubstr("a.csv:3")));
  scattered = true;
  EXPECT_THAT(choice(options, 8), FieldsAre(kUnusual, TacticOrigin::tuned, HasSubstr("a.csv:2")));
  EXPECT_EQ(choice(options, 16).kernel, kUnusual);
}

TEST_F(TunedPlan, OnlyShortChunksChangeTheBucket) {
  const std::string file = table("a.csv", {row(kUnusual, 3), row(kUnusual, 900, 32768)});
  EXPECT_THAT(choice({.chunk_tokens = 8, .tables = {file}}, 1000).reason, HasSubstr("a.csv:2"));
  EXPECT_THAT(choice({.max_tokens = 100'000, .tables = {file}}, 100'000).reason, HasSubstr("a.csv:3"));
}

TEST_F(TunedPlan, EveryPartOfTheKeyCounts) {
  using Edit = void (*)(TableKey&);
  const Edit edits[] = {[](auto& key) { key.device += " II"; },
                        [](auto& key) { key.layer.experts = 2; },
                        [](auto& key) { key.layer.top_k = 1; },
                        [](auto& key) { key.layer.hidden = 128; },
                        [](auto& key) { key.layer.inter = 64; },
                        [](auto& key) { key.layer.format = "mxfp4"; },
                        [](auto& key) { key.layer.input_format = "fp8_block"; },
                        [](auto& key) { key.layer.io_type = "fp16"; },
                        [](auto& key) { key.layer.activation = "geglu"; },
                        [](auto& key) { key.layer.weight_on_input = true; }};
  for (const Edit edit : edits) {
    TableRow other = row(kUnusual, 1);
    edit(other.key);
    EXPECT_EQ(choice({.tables = {table("a.csv", {other})}}).origin, TacticOrigin::cost_model);
  }
}

TEST_F(TunedPlan, TheFastestUsableRowOfAllTablesWins) {
  const std::string own = table("own.csv", {row(usual, 5), row("cpu.gone", 1)});
  EXPECT_THAT(choice({.tables = {own}}), FieldsAre(usual, TacticOrigin::tuned, HasSubstr("own.csv:2")));
  fs::create_directories(folder / "more");
  table("more/fast.csv", {row(kUnusual, 4)});
  std::ofstream(folder / "more/untuned.csv") << "experts,top_k,hidden,inter\n";
  setenv("MOEKIT_TABLES", (table("slow.csv", {row(usual, 9)}) + "::" + (folder / "more").string()).c_str(),
         1);
  EXPECT_THAT(choice({.tables = {own}}), FieldsAre(kUnusual, TacticOrigin::tuned, HasSubstr("fast.csv:2")));
  EXPECT_EQ(choice({.tables = {own}, .use_tables = false}).origin, TacticOrigin::cost_model);
  EXPECT_THAT(choice({.tactic = usual}), FieldsAre(usual, TacticOrigin::forced, testing::_));
}

TEST_F(TunedPlan, SaysWhyARowGaveWay) {
  EXPECT_THAT(
      choice({.tables = {table("a.csv", {row("cpu.gone", 1)})}}),
      FieldsAre(usual, TacticOrigin::cost_model, HasSubstr("a.csv:2 is not used: there is no kernel")));
  scattered = true;
  EXPECT_THAT(
      choice({.tables = {table("a.csv", {row(usual, 1)})}}),
      FieldsAre(kUnusual, TacticOrigin::cost_model, HasSubstr("but it refuses these tensors: each weight")));
}

TEST_F(TunedPlan, AShardTakesTheRowsOfItsWhole) {
  const std::string file = table("a.csv", {row(usual, 5), row(usual, 3, 8, 8), row(usual, 1, 8, 32)});
  LayerFields second_rank = kLayer;
  second_rank.first_expert = 4;
  EXPECT_THAT(choice({.tables = {file}}).reason, HasSubstr("a.csv:2"));
  EXPECT_THAT(choice({.tables = {file}}, 8, second_rank).reason, HasSubstr("a.csv:3"));
  EXPECT_THAT(choice({.tables = {file}, .total_experts = 32}).reason, HasSubstr("a.csv:4"));
  EXPECT_EQ(choice({.tables = {file}, .total_experts = 16}).origin, TacticOrigin::cost_model);
}

TEST_F(TunedPlan, ATableThatCannotBeReadIsAnError) {
  setenv("MOEKIT_TABLES", (folder / "missing.csv").c_str(), 1);
  EXPECT_TRUE(refuses([&] { choice({}); }, "MOEKIT_TABLES: cannot read"));
}

}  // namespace
}  // namespace moekit::test
