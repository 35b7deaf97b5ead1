#include "bench/trial.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "moekit/error.h"
#include "moekit/plan.h"
#include "moekit/reference.h"

namespace moekit::bench {
namespace {

// A small layer on the CPU, for tactics that are planted to be wrong.
struct Bench {
  explicit Bench(std::int64_t ep = 1)
      : shape(resolve({.experts = 64, .top_k = 2, .hidden = 64, .inter = 32, .ep = ep})),
        schedule(make_schedule(shape, {.tokens = 100, .cache_bytes = 1 << 20})),
        weights(shape, Device::cpu(), schedule.copies, 1),
        trial(shape.spec, schedule, weights, {.seed = 2, .checked_rows = 2, .duration_ms = 1}),
        plan(shape.spec, Device::cpu(), {.max_tokens = 100}),
        workspace(Device::cpu(), plan.workspace_bytes()) {}

  [[nodiscard]] Layer right() const {
    return [this](const ExpertWeights& experts, const Batch& batch, void*) {
      return plan.run(experts, batch, {.workspace = workspace.data(), .threads = 1});
    };
  }

  Shape shape;
  Schedule schedule;
  RandomWeights weights;
  Trial trial;
  Plan plan;
  Buffer workspace;
};

std::string_view write_zeros(const ExpertWeights& /*weights*/, const Batch& batch, void* /*stream*/) {
  std::memset(batch.y.data, 0, batch.y.elements() * size_of(batch.y.dtype));
  return "zeros";
}

void expect_failure(const Result& result, const std::string& cause) {
  EXPECT_EQ(result.status, Status::failed);
  EXPECT_THAT(result.reason, testing::HasSubstr(cause));
  EXPECT_FALSE(result.timing);
}

TEST(Trial, TimesARightTacticOnEveryCopyOfTheWeights) {
  Bench bench;
  std::set<const void*> seen;
  const Result result =
      bench.trial.measure("auto", [&](const auto& weights, const auto& batch, void* stream) {
        seen.insert(weights.down.weight.data);
        return bench.right()(weights, batch, stream);
      });
  ASSERT_EQ(result.status, Status::ok) << result.reason;
  EXPECT_THAT(result.kernel, testing::StartsWith("cpu."));
  EXPECT_GT(result.timing.value().median_us, 0);
  EXPECT_EQ(seen.size(), 3U);
}

TEST(Trial, RejectsATacticThatReturnsZeros) {
  expect_failure(Bench().trial.measure("planted", write_zeros), "differs from the reference by 1,");
}

TEST(Trial, RejectsZerosThoughMostTokensMissTheShard) {
  expect_failure(Bench(32).trial.measure("planted", write_zeros), "differs from the reference by 1,");
}

TEST(Trial, RejectsATacticThatLeavesTheOutputOfTheOneBefore) {
  Bench bench;
  ASSERT_EQ(bench.trial.measure("auto", bench.right()).status, Status::ok);
  expect_failure(bench.trial.measure("planted", [](const auto&, const auto&, void*) { return "idle"; }),
                 "not written");
}

TEST(Trial, RejectsATacticThatStopsWorkingOnceItIsTimed) {
  Bench bench;
  std::size_t calls = 0;
  const Layer tiring = [&](const ExpertWeights& weights, const Batch& batch, void* stream) {
    return ++calls > bench.schedule.calls.size() ? "idle" : bench.right()(weights, batch, stream);
  };
  expect_failure(bench.trial.measure("planted", tiring), "not written");
}

TEST(Trial, ARefusalOrADeviceErrorCostsOnlyItsOwnRow) {
  Bench bench;
  const auto throwing = [](auto error) {
    return [error](const auto&, const auto&, void*) -> std::string_view { throw decltype(error)(error); };
  };
  const Result refused = bench.trial.measure("planted", throwing(Unsupported("odd strides")));
  EXPECT_EQ(refused.status, Status::skipped);
  EXPECT_EQ(refused.reason, "odd strides");
  expect_failure(bench.trial.measure("planted", throwing(DeviceError("bad launch"))), "bad launch");
  EXPECT_EQ(bench.trial.measure("auto", bench.right()).status, Status::ok);
}

TEST(Workload, OutputsAreNearOne) {
  for (const std::int64_t top_k : {1, 16}) {
    const Shape shape = resolve({.experts = 16, .top_k = top_k, .hidden = 256, .inter = 128});
    const RandomWeights weights(shape, Device::cpu(), 1, 1);
    const RandomBatches batches(shape.spec, Device::cpu(), make_schedule(shape, {.tokens = 4}), 2);
    const std::vector<double> y = reference::expert_rows(shape.spec, Device::cpu(), weights.copy(0),
                                                         batches.batch(0), reference::sample_tokens(4, 4, 0));
    double squares = 0;
    for (const double value : y) squares += value * value;
    EXPECT_NEAR(std::sqrt(squares / static_cast<double>(y.size())), 1, 0.3);
  }
}

TEST(Workload, QuantisedOutputsAreNearOneInEveryCopy) {
  for (const Format format : all_formats()) {
    for (const InputFormat inputs : input_formats_for(format)) {
      const Shape shape = resolve({.experts = 4,
                                   .top_k = 2,
                                   .hidden = 256,
                                   .inter = 160,
                                   .format = std::string(name_of(format)),
                                   .input_format = std::string(name_of(inputs))});
      const RandomWeights weights(shape, Device::cpu(), 3, 1);
      const RandomBatches batches(shape.spec, Device::cpu(), make_schedule(shape, {.tokens = 4}), 2);
      const auto output = [&](int copy) {
        return reference::expert_rows(shape.spec, Device::cpu(), weights.plain_copy(copy), batches.batch(0),
                                      reference::sample_tokens(4, 4, 0));
      };
      const std::vector<double> y = output(2);
      const double squares = std::inner_product(y.begin(), y.end(), y.begin(), 0.0);
      EXPECT_NEAR(std::sqrt(squares / static_cast<double>(y.size())), 1, 0.3) << shape.describe();
      EXPECT_NE(weights.copy(2).up.weight.data, weights.copy(0).up.weight.data);
    }
  }
}

TEST(Workload, ALayoutDecidesTheStrides) {
  using Strides = std::array<std::int64_t, kMaxRank>;
  for (const auto& [layout, strides] : {std::pair{"default", Strides{96, 8, 1}},
                                        {"interleaved", Strides{96, 16, 1}},
                                        {"transposed", Strides{96, 1, 12}},
                                        {"transposed_interleaved", Strides{96, 2, 12}}}) {
    const Shape shape = resolve({.experts = 2, .top_k = 1, .hidden = 8, .inter = 6, .layout = layout});
    EXPECT_EQ(RandomWeights(shape, Device::cpu(), 1, 1).copy(0).up.weight.strides, strides) << layout;
  }
}

}  // namespace
}  // namespace moekit::bench
