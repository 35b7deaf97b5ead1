#include "bench/random.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <numeric>
#include <set>

#include "bench/workload.h"
#include "layer/scalar.h"
#include "moekit/error.h"

namespace moekit::bench {
namespace {

std::vector<float> download(const DeviceTensor& tensor) {
  std::vector<std::byte> bytes(tensor.buffer.size());
  tensor.buffer.download(bytes.data(), bytes.size());
  std::vector<float> values(tensor.view.elements());
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = load_float(bytes.data(), tensor.view.dtype, static_cast<std::int64_t>(index));
  }
  return values;
}

std::vector<float> normal_values(Device device, DType type, std::uint64_t seed) {
  const DeviceTensor tensor(device, type, {1001, 999});
  fill_normal(device, tensor.view, seed, 3);
  return download(tensor);
}

TEST(FillNormal, HasTheMomentsOfANormalAndNoCorrelation) {
  for (const DType type : {DType::fp32, DType::fp16, DType::bf16}) {
    const std::vector<float> values = normal_values(Device::cpu(), type, 1);
    const auto mean_of = [&](auto term) {
      double sum = 0;
      for (std::size_t index = 1; index < values.size(); ++index) {
        sum += term(values[index] / 3.0, values[index - 1] / 3.0);
      }
      return sum / static_cast<double>(values.size() - 1);
    };
    // Five standard errors of a million draws.
    EXPECT_NEAR(mean_of([](double value, double) { return value; }), 0, 0.005);
    EXPECT_NEAR(mean_of([](double value, double) { return value * value; }), 1, 0.007);
    EXPECT_NEAR(mean_of([](double value, double) { return std::pow(value, 4); }), 3, 0.05);
    EXPECT_NEAR(mean_of([](double value, double before) { return value * before; }), 0, 0.005);
  }
}

TEST(FillNormal, TheSeedDecides) {
  EXPECT_TRUE(normal_values(Device::cpu(), DType::bf16, 1) == normal_values(Device::cpu(), DType::bf16, 1));
  EXPECT_FALSE(normal_values(Device::cpu(), DType::bf16, 1) == normal_values(Device::cpu(), DType::bf16, 2));
}

TEST(FillNormal, AGpuDrawsWhatTheCpuDraws) {
  if (const auto reason = why_unavailable(Device::cuda())) GTEST_SKIP() << *reason;
  for (const DType type : {DType::fp32, DType::bf16}) {
    EXPECT_TRUE(normal_values(Device::cuda(), type, 1) == normal_values(Device::cpu(), type, 1));
  }
}

RC_GTEST_PROP(FillNormal, WritesAViewAndNothingElse, ()) {
  const auto size = [] { return *rc::gen::inRange<std::int64_t>(1, 8); };
  DeviceTensor tensor(Device::best(), DType::fp32, {size(), size(), size()});
  tensor.buffer.fill(kPoison);
  MutableTensorView view = tensor.view;
  for (int dim = 0; dim < view.rank; ++dim) {
    const std::int64_t step = *rc::gen::inRange(1, 3);
    view = view.slice(dim, 0, *rc::gen::inRange<std::int64_t>(0, (view.shape[dim] - 1) / step + 2), step);
  }
  view = view.transposed(*rc::gen::inRange(0, 3), *rc::gen::inRange(0, 3));
  fill_normal(Device::best(), view, 1, 1);

  const std::vector<float> values = download(tensor);
  for (std::int64_t index = 0; index < view.elements(); ++index) {
    const std::int64_t offset = index / (view.shape[1] * view.shape[2]) * view.strides[0] +
                                index / view.shape[2] % view.shape[1] * view.strides[1] +
                                index % view.shape[2] * view.strides[2];
    RC_ASSERT(std::isfinite(values[offset]));
  }
  RC_ASSERT(std::ranges::count_if(values, [](float value) { return std::isfinite(value); }) ==
            view.elements());
}

RC_GTEST_PROP(RandomRouting, GivesEachTokenDistinctExpertsAndWeightsThatSumToOne, (std::uint64_t seed)) {
  const int experts = *rc::gen::inRange(1, 40);
  const int top_k = *rc::gen::inRange(1, std::min(experts, kMaxTopK) + 1);
  const RandomRouting routing =
      random_routing({.tokens = 5, .experts = experts, .top_k = top_k, .seed = seed, .hot_share = 0.2});
  for (int first = 0; first < 5 * top_k; first += top_k) {
    const std::set<int> ids(routing.ids.begin() + first, routing.ids.begin() + first + top_k);
    RC_ASSERT(std::ssize(ids) == top_k && *ids.begin() >= 0 && *ids.rbegin() < experts);
    const auto weights = routing.weights.begin() + first;
    RC_ASSERT(std::abs(std::accumulate(weights, weights + top_k, 0.0) - 1) < 1e-5);
  }
}

TEST(RandomRouting, IsUniformInEverySlot) {
  const RandomRouting routing = random_routing({.tokens = 50'000, .experts = 5, .top_k = 3, .seed = 1});
  std::vector<int> counts(15);
  for (std::size_t slot = 0; slot < routing.ids.size(); ++slot) ++counts[slot % 3 * 5 + routing.ids[slot]];
  // Five standard deviations.
  for (const int count : counts) EXPECT_NEAR(count, 10'000, 450);
}

TEST(RandomRouting, SendsTheHotShareToTheFirstExperts) {
  const RandomRouting routing =
      random_routing({.tokens = 10'000, .experts = 100, .top_k = 2, .seed = 1, .hot_share = 0.5});
  EXPECT_NEAR(std::ranges::count(routing.ids, 1), 5'100, 250);
  EXPECT_NEAR(std::ranges::count(routing.ids, 2), 100, 50);
}

TEST(RandomRouting, RefusesMoreChoicesThanExperts) {
  EXPECT_THROW(random_routing({.tokens = 1, .experts = 2, .top_k = 3}), InvalidInput);
}

}  // namespace
}  // namespace moekit::bench
