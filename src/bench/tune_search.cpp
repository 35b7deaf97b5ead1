#include "bench/tune_search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>

#include "bench/environment.h"
#include "bench/stages.h"
#include "bench/tune_race.h"
#include "layer/backend.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "moekit/reference.h"
#include "plan/devices.h"

namespace moekit::bench {
namespace {

// One call is timed roughly: with its launch, and with whatever the cache held.
constexpr double kScreeningRatio = 1.5;
constexpr double kScreeningSlackUs = 30;
constexpr double kCheapUs = 1000;

// Once tiles are full, a tactic this far behind, and not catching up, will not win with more tokens.
constexpr double kRetiringRatio = 2.5;
constexpr double kFullTileRows = 64;
constexpr double kCatchingUp = 0.9;

// A GPU repeats the calls of one replay. If their weights then stay in its cache, that saves 1% of this.
constexpr double kReplayUs = 4000;

// The independent uses of the seed.
enum Stream : std::uint8_t { kWeights, kRoutings, kInputs, kProbes };

bool is_far_behind(double time_us, double best_us) {
  return time_us > kScreeningRatio * best_us + kScreeningSlackUs;
}

bool selects(const std::string& wanted, const std::string& tactic) {
  return tactic == wanted || tactic.starts_with(wanted + ".");
}

}  // namespace

void TuneOptions::validate() const {
  require_available(device);
  check_range("--seed", seed, 0, std::numeric_limits<std::int64_t>::max());
  check_range("--check-rows", checked_rows, 2, 4096);
  check_range("--threads", threads, 0, 1024);
  if (!(duration_ms > 0 && duration_ms <= 60'000))
    fail("--time-ms must be above 0 and at most 60000, got {}", duration_ms);
  if (threads > 0 && device.kind != Device::Kind::cpu) {
    fail("--threads is for the CPU, but the device is {}", device.name());
  }
  const std::vector<TacticInfo> known =
      list_tactics(LayerSpec({.experts = 1, .top_k = 1, .hidden = 1, .inter = 1}), device);
  for (const std::string& wanted : tactics) {
    if (std::ranges::none_of(known, [&](const TacticInfo& info) { return selects(wanted, info.name); })) {
      fail("unknown tactic '{}'; `moekit info` lists those for {}", wanted, device.name());
    }
  }
}

std::string_view name_of(Outcome outcome) {
  constexpr std::array<std::string_view, 6> kNames = {"fastest", "timed",   "screened",
                                                      "not_run", "refused", "failed"};
  return kNames.at(static_cast<std::size_t>(outcome));
}

const Attempt* BucketResult::winner() const {
  const auto found = std::ranges::find(attempts, Outcome::fastest, &Attempt::outcome);
  return found == attempts.end() ? nullptr : &*found;
}

std::optional<double> BucketResult::cost_model_ratio() const {
  const auto choice = std::ranges::find(attempts, true, &Attempt::cost_models_choice);
  if (winner() == nullptr || choice == attempts.end() || !choice->timing) return std::nullopt;
  return choice->timing->median_us / winner()->timing.value().median_us;
}

// The search at one token count. Attempts have the indices of the candidates.
class TacticSearch::Bucket {
 public:
  Bucket(TacticSearch& search, const Schedule& schedule)
      : search_(search),
        candidates_(search.candidates_),
        schedule_(with_checked_routing(schedule)),
        batches_(search.shape_.spec, search.options_.device, schedule_,
                 derive_seed(search.options_.seed, kInputs)),
        checked_(batches_.batch(static_cast<int>(schedule.routings.size()))),
        checks_(candidates_.size()) {
    search.probes_->plant_inputs(checked_.x);
    const std::string_view kernel = search.cost_model_.tactic_for(search.weights_->copy(0), checked_);
    for (const Candidate& candidate : candidates_) {
      attempts_.push_back(
          {.tactic = candidate.tactic, .cost_models_choice = candidate.tactic == tactic_in(kernel)});
    }
  }

  std::vector<Attempt> run() {
    // A winner that turns out wrong may have put others out, so the search starts over without it.
    while (true) {
      const std::vector<std::size_t> contenders = screen();
      if (contenders.empty()) return attempts_;
      const std::size_t leader = time_contenders(contenders);
      if (!check(leader)) continue;
      attempts_[leader].outcome = Outcome::fastest;
      attempts_[leader].first_gemm_share = first_gemm_share(stages_of(leader));
      remember();
      return attempts_;
    }
  }

 private:
  [[nodiscard]] Schedule with_checked_routing(Schedule schedule) const {
    schedule.routings.push_back(search_.probes_->planted_in(schedule.routings.front()));
    return schedule;
  }

  [[nodiscard]] Execution execution(void* stream) const {
    return {search_.workspace_.data(), stream, static_cast<int>(search_.options_.threads)};
  }

  // So that a tactic cannot pass on what another left behind.
  void poison() {
    const Device device = search_.options_.device;
    batches_.poison_output();
    memory_of(device).fill(device.index, search_.workspace_.data(), kPoison,
                           search_.cost_model_.workspace_bytes(schedule_.tokens));
  }

  void drop(std::size_t index, Outcome outcome, std::string reason) {
    attempts_[index].outcome = outcome;
    attempts_[index].reason = std::move(reason);
    attempts_[index].timing.reset();
  }

  // Runs one call with the probes in it. Returns its microseconds if the output is right.
  std::optional<double> check(std::size_t index) {
    double time_us = 0;
    poison();
    try {
      if (!checks_[index]) {
        checks_[index] = record(search_.options_.device, [this, index](void* stream) {
          candidates_[index].run(search_.weights_->copy(0), checked_, execution(stream));
        });
      }
      time_us = checks_[index](1).front();
    } catch (const Unsupported& refusal) {
      drop(index, Outcome::refused, refusal.what());
      return std::nullopt;
    } catch (const DeviceError& error) {
      drop(index, Outcome::failed, error.what());
      require_device_after(attempts_[index]);
      return std::nullopt;
    }
    const double error = search_.probes_->error_of(checked_.y);
    const double limit = reference::error_limit(search_.shape_.spec);
    attempts_[index].error = std::max(error, attempts_[index].error.value_or(0));
    if (error <= limit) return time_us;
    drop(index, Outcome::failed,
         std::isfinite(error) ? fmt::format("its error is {:.2g}, and the limit is {}", error, limit)
                              : "it left a row unwritten or not finite");
    return std::nullopt;
  }

  void require_device_after(const Attempt& attempt) {
    try {
      poison();
    } catch (const DeviceError&) {
      fail<DeviceError>(
          "{} brought the device down at {} tokens ({}); run again with a --tactic that leaves it out",
          attempt.tactic, schedule_.tokens, attempt.reason);
    }
  }

  // Checks each tactic that may still win, the most promising first. Returns those worth timing well.
  std::vector<std::size_t> screen() {
    std::vector<std::size_t> order(candidates_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::size_t index) {
      return std::pair(!attempts_[index].cost_models_choice, candidates_[index].screened_ratio);
    });
    std::erase_if(order, [&](std::size_t index) { return attempts_[index].outcome >= Outcome::refused; });
    best_us_ = std::numeric_limits<double>::infinity();
    screened_us_.clear();
    for (const std::size_t index : order) {
      const Candidate& candidate = candidates_[index];
      // More tokens never take less time.
      const bool hopeless = candidate.retired || is_far_behind(candidate.screened_us, best_us_);
      if (hopeless && !screened_us_.empty()) {
        drop(index, Outcome::not_run,
             fmt::format("it took {:.0f} us at {} tokens, {:.1f} times the fastest", candidate.screened_us,
                         candidate.screened_tokens, candidate.screened_ratio));
        continue;
      }
      std::optional<double> time_us = check(index);
      if (!time_us) continue;
      // A first call may have been held up, so it is repeated where that is cheap or would decide.
      if (*time_us < (is_far_behind(*time_us, best_us_) ? 1e3 * search_.options_.duration_ms : kCheapUs)) {
        time_us = std::min(*time_us, checks_[index](1).front());
      }
      screened_us_[index] = *time_us;
      best_us_ = std::min(best_us_, *time_us);
    }
    std::vector<std::size_t> contenders;
    for (const auto& [index, time_us] : screened_us_) {
      drop(index, Outcome::screened, "");
      attempts_[index].timing = summarize({time_us});
      if (attempts_[index].cost_models_choice || !is_far_behind(time_us, best_us_))
        contenders.push_back(index);
    }
    return contenders;
  }

  // Small weights have hundreds of copies, and a call for each may take minutes. So a replay takes as many
  // rounds of the routings as fill kReplayUs, and the next one goes on from there.
  [[nodiscard]] std::size_t calls_in_replay() const {
    const auto routings = static_cast<double>(schedule_.routings.size() - 1);
    const double calls = routings * std::ceil(kReplayUs / (routings * best_us_));
    return static_cast<std::size_t>(std::min(calls, static_cast<double>(schedule_.calls.size())));
  }

  // Returns the fastest.
  std::size_t time_contenders(const std::vector<std::size_t>& contenders) {
    const std::size_t count = calls_in_replay();
    const auto calls = static_cast<double>(count);
    std::size_t next = 0;
    std::vector<Runner> runners;
    for (const std::size_t index : contenders) {
      const auto work = [this, index, count, &next](void* stream) {
        for (std::size_t done = 0; done < count; ++done) {
          const Call& call = schedule_.calls[next++ % schedule_.calls.size()];
          candidates_[index].run(search_.weights_->copy(call.copy), batches_.batch(call.routing),
                                 execution(stream));
        }
      };
      runners.push_back({.replay = record(search_.options_.device, work),
                         .estimate_us = calls * screened_us_.at(index),
                         .stays = attempts_[index].cost_models_choice});
    }
    const std::vector<RunnerTime> times = race(runners, search_.options_.duration_ms);
    for (std::size_t runner = 0; runner < times.size(); ++runner) {
      Attempt& attempt = attempts_[contenders[runner]];
      attempt.outcome = Outcome::timed;
      attempt.timing = times[runner].timing;
      attempt.timing->median_us /= calls;
    }
    const auto leader = std::ranges::min_element(
        times, {}, [](const RunnerTime& time) { return std::pair(!time.finished, time.timing.median_us); });
    return contenders[leader - times.begin()];
  }

  [[nodiscard]] std::vector<Stage> stages_of(std::size_t index) const {
    const Call& call = schedule_.calls.front();
    const auto work = [&](void* stream) {
      candidates_[index].run(search_.weights_->copy(call.copy), batches_.batch(call.routing),
                             execution(stream));
    };
    return time_stages(search_.options_.device, work, 1, attempts_[index].timing.value().replays);
  }

  void remember() {
    const Shape& shape = search_.shape_;
    const double rows_per_expert =
        static_cast<double>(schedule_.tokens) * shape.spec->top_k / shape.routed_ids;
    for (const auto& [index, time_us] : screened_us_) {
      Candidate& candidate = candidates_[index];
      const double ratio = time_us / best_us_;
      candidate.retired = rows_per_expert >= kFullTileRows && ratio > kRetiringRatio &&
                          ratio > kCatchingUp * candidate.screened_ratio && candidate.screened_tokens > 0;
      candidate.screened_tokens = static_cast<int>(schedule_.tokens);
      candidate.screened_us = time_us;
      candidate.screened_ratio = ratio;
    }
  }

  TacticSearch& search_;
  std::vector<Candidate>& candidates_;
  // The timed routings, then the one with the probes.
  Schedule schedule_;
  RandomBatches batches_;
  Batch checked_;
  std::vector<Replay> checks_;
  std::vector<Attempt> attempts_;
  std::map<std::size_t, double> screened_us_;
  double best_us_ = 0;
};

TacticSearch::TacticSearch(const Shape& shape, const std::vector<int>& buckets, const TuneOptions& options)
    : shape_(shape),
      options_(options),
      cost_model_(
          shape.spec, options.device,
          {.max_tokens = std::ranges::max(buckets), .use_tables = false, .total_experts = shape.routed_ids}) {
  const int most_tokens = std::ranges::max(buckets);
  for (const TacticInfo& info : list_tactics(shape.spec, options.device)) {
    const auto wants = [&](const std::string& wanted) { return selects(wanted, info.name); };
    if (!options.tactics.empty() && std::ranges::none_of(options.tactics, wants)) continue;
    if (info.refusal) {
      refusals_.push_back({.tactic = info.name, .outcome = Outcome::refused, .reason = *info.refusal});
      continue;
    }
    const auto plan = std::make_shared<Plan>(shape.spec, options.device,
                                             PlanOptions{.max_tokens = most_tokens, .tactic = info.name});
    add(info.name, [plan](const ExpertWeights& weights, const Batch& batch, const Execution& execution) {
      plan->run(weights, batch, execution);
    });
  }
  if (candidates_.empty()) {
    fail<Unsupported>("{} cannot run this layer: {}", refusals_.at(0).tactic, refusals_.at(0).reason);
  }

  int copies = 1;
  const std::size_t cache_bytes = hardware_of(options.device).cache_bytes;
  for (const int tokens : buckets) {
    schedules_[tokens] = make_schedule(
        shape, {.tokens = tokens, .seed = derive_seed(options.seed, kRoutings), .cache_bytes = cache_bytes});
    copies = std::max(copies, schedules_[tokens].copies);
  }
  require_memory(copies, cost_model_.workspace_bytes(), most_tokens);
  weights_.emplace(shape, options.device, copies, derive_seed(options.seed, kWeights));
  probes_.emplace(shape, options.device, weights_->plain_copy(0), static_cast<int>(options.checked_rows),
                  derive_seed(options.seed, kProbes));
  workspace_ = Buffer(options.device, cost_model_.workspace_bytes());
}

void TacticSearch::require_memory(int copies, std::size_t workspace_bytes, int tokens) const {
  const double needed = RandomWeights::bytes_needed(shape_, options_.device, copies) +
                        2.0 * tokens * shape_.spec->hidden * size_of(shape_.spec.io_type()) +
                        static_cast<double>(workspace_bytes);
  const auto present = static_cast<double>(hardware_of(options_.device).memory_bytes);
  if (needed > present) {
    fail<Unsupported>("it needs {:.1f} GB, but {} has {:.1f} GB; --tp or --ep would tune a shard",
                      needed / 1e9, options_.device.name(), present / 1e9);
  }
}

void TacticSearch::add(std::string tactic, Run run) {
  candidates_.push_back({std::move(tactic), std::move(run)});
}

BucketResult TacticSearch::search(int tokens) {
  const Schedule& schedule = schedules_.at(tokens);
  BucketResult result{tokens, Bucket(*this, schedule).run(), schedule.flops, schedule.bytes};
  result.attempts.insert(result.attempts.end(), refusals_.begin(), refusals_.end());
  return result;
}

}  // namespace moekit::bench
