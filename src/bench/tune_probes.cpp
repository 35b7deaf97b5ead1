#include "bench/tune_probes.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "moekit/reference.h"
#include "plan/devices.h"

namespace moekit::bench {
namespace {

// Copies load the same experts, so only a small share of a batch may be copies.
constexpr std::int64_t kTokensPerCopy = 8;
constexpr std::int64_t kMostCopies = 16;

// Each probe takes an expert held here, the last and the first in turn, since a shard would miss most.
Schedule probe_schedule(const Shape& shape, int count, std::uint64_t seed) {
  const int top_k = shape.spec->top_k;
  RandomRouting routing =
      random_routing({.tokens = count, .experts = shape.routed_ids, .top_k = top_k, .seed = seed});
  for (std::ptrdiff_t probe = 0; probe < count; ++probe) {
    const auto ids = std::span(routing.ids).subspan(probe * top_k, top_k);
    const int held = probe % 2 == 0 ? shape.spec->experts - 1 : 0;
    if (std::ranges::count(ids, held) == 0) ids[probe % top_k] = held;
  }
  return {.tokens = count, .routings = {std::move(routing)}};
}

}  // namespace

Probes::Probes(const Shape& shape, Device device, const ExpertWeights& weights, int count, std::uint64_t seed)
    : spec_(shape.spec),
      device_(device),
      seed_(seed),
      schedule_(probe_schedule(shape, count, seed)),
      batches_(spec_, device, schedule_, derive_seed(seed, 0)),
      slack_(count) {
  std::vector<std::int64_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  expected_ = reference::expert_rows(spec_, device, weights, batches_.batch(0), tokens, slack_);
}

std::vector<std::int64_t> Probes::places(std::int64_t tokens) const {
  const std::int64_t copies = std::max(schedule_.tokens, std::min(tokens / kTokensPerCopy, kMostCopies));
  return reference::sample_tokens(tokens, static_cast<int>(copies), seed_);
}

RandomRouting Probes::planted_in(RandomRouting routing) const {
  const std::int64_t top_k = spec_->top_k;
  const RandomRouting& own = schedule_.routings.front();
  std::int64_t copy = 0;
  for (const std::int64_t place : places(std::ssize(routing.ids) / top_k)) {
    const std::int64_t first = copy++ % schedule_.tokens * top_k;
    std::copy_n(own.ids.begin() + first, top_k, routing.ids.begin() + place * top_k);
    std::copy_n(own.weights.begin() + first, top_k, routing.weights.begin() + place * top_k);
  }
  return routing;
}

void Probes::plant_inputs(const TensorView& x) const {
  const TensorView own = batches_.batch(0).x;
  std::int64_t copy = 0;
  for (const std::int64_t place : places(x.shape[0])) {
    memory_of(device_).copy(device_.index, const_cast<void*>(x.slice(0, place, 1).data),
                            own.slice(0, copy++ % schedule_.tokens, 1).data, x.shape[1] * size_of(x.dtype));
  }
}

double Probes::error_of(const TensorView& y) const {
  const std::vector<std::int64_t> rows = places(y.shape[0]);
  std::vector<double> expected;
  std::vector<double> slack;
  for (std::int64_t copy = 0; copy < std::ssize(rows); ++copy) {
    const std::int64_t probe = copy % schedule_.tokens;
    const auto row = std::span(expected_).subspan(probe * spec_->hidden, spec_->hidden);
    expected.insert(expected.end(), row.begin(), row.end());
    slack.push_back(slack_[probe]);
  }
  return reference::worst_row_error(device_, y, rows, expected, slack);
}

}  // namespace moekit::bench
