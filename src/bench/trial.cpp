#include "bench/trial.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "moekit/error.h"
#include "moekit/reference.h"

namespace moekit::bench {
namespace {

// Most tokens may miss a shard, and their rows of zeros prove little. So one that does not is added.
std::vector<std::int64_t> tokens_to_check(const LayerSpec& spec, const Schedule& schedule,
                                          const TrialOptions& options) {
  std::vector<std::int64_t> tokens =
      reference::sample_tokens(schedule.tokens, options.checked_rows, options.seed);
  const std::vector<std::int32_t>& ids = schedule.routings[schedule.calls.back().routing].ids;
  const auto live = std::ranges::find_if(ids, [&](std::int32_t id) { return id < spec->experts; });
  if (live == ids.end()) return tokens;
  const std::int64_t token = (live - ids.begin()) / spec->top_k;
  const auto place = std::ranges::lower_bound(tokens, token);
  if (place == tokens.end() || *place != token) tokens.insert(place, token);
  return tokens;
}

}  // namespace

Trial::Trial(const LayerSpec& spec, const Schedule& schedule, const RandomWeights& weights,
             const TrialOptions& options)
    : spec_(spec),
      schedule_(schedule),
      weights_(weights),
      options_(options),
      batches_(spec, options.device, schedule, options.seed),
      checked_tokens_(tokens_to_check(spec, schedule, options)) {}

Result Trial::measure(const std::string& tactic, const Layer& layer) {
  Result result{.tokens = schedule_.tokens,
                .tactic = tactic,
                .experts_touched = schedule_.experts_touched,
                .flops = schedule_.flops,
                .bytes = schedule_.bytes,
                .weight_copies = schedule_.copies,
                .cold = schedule_.cold};
  batches_.poison_output();
  try {
    check_and_time(layer, result);
  } catch (const Unsupported& refusal) {
    result.status = Status::skipped;
    result.reason = refusal.what();
  } catch (const DeviceError& error) {
    result.status = Status::failed;
    result.reason = error.what();
  }
  return result;
}

void Trial::check_and_time(const Layer& layer, Result& result) {
  std::vector<std::pair<ExpertWeights, Batch>> calls;
  calls.reserve(schedule_.calls.size());
  for (const Call& call : schedule_.calls) {
    calls.emplace_back(weights_.copy(call.copy), batches_.batch(call.routing));
  }
  const Work work = [&](void* stream) {
    for (const auto& [weights, batch] : calls) result.kernel = layer(weights, batch, stream);
  };
  const Replay replay = record(options_.device, work, options_.eager);
  prepare();
  const double first_us = replay(1).front();
  if (!passes(result)) return;

  batches_.poison_output();
  Timing timing = time_replays(replay, first_us, options_.duration_ms);
  if (!passes(result)) return;
  if (options_.stages) {
    try {
      result.stages = time_stages(options_.device, work, static_cast<int>(calls.size()), timing.replays);
    } catch (const DeviceError& error) {
      result.no_stages = error.what();
    }
  }
  timing.median_us /= static_cast<double>(calls.size());
  result.timing = timing;
}

std::vector<double> Trial::reference_rows(std::span<double> slack) const {
  return reference::expert_rows(spec_, options_.device, weights_.plain_copy(schedule_.calls.back().copy),
                                batch(), checked_tokens_, slack);
}

void Trial::prepare() {
  if (!expected_.empty()) return;
  slack_.resize(checked_tokens_.size());
  expected_ = reference_rows(slack_);
}

bool Trial::inputs_are_intact() const { return expected_.empty() || reference_rows({}) == expected_; }

bool Trial::passes(Result& result) {
  return judge_error(
      spec_, reference::worst_row_error(options_.device, batch().y, checked_tokens_, expected_, slack_),
      result);
}

bool judge_error(const LayerSpec& spec, double error, Result& result) {
  const double limit = reference::error_limit(spec);
  result.error = error;
  if (error <= limit) return true;
  result.status = Status::failed;
  result.reason =
      std::isfinite(error)
          ? fmt::format("a row differs from the reference by {:.2g}, and the limit is {}", error, limit)
          : "a row was not written, is not finite, or is not zero where it should be";
  return false;
}

}  // namespace moekit::bench
