#include "bench/benchmark.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "bench/trial.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "plan/devices.h"

namespace moekit::bench {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 22;
constexpr std::int64_t kMaxTokenCounts = 256;
constexpr std::int64_t kMaxCheckedRows = 4096;
constexpr std::int64_t kMaxThreads = 1024;
constexpr double kMaxDurationMs = 600'000;

// The independent uses of the seed.
enum Stream : std::uint8_t { kWeights, kRoutings, kInputs };

const Request& validated(const Request& request) {
  require_available(request.device);
  check_range("the number of token counts", std::ssize(request.tokens), 1, kMaxTokenCounts);
  for (const std::int64_t tokens : request.tokens) check_range("--tokens", tokens, 1, kMaxTokens);
  const Method& method = request.method;
  check_range("--seed", method.seed, 0, std::numeric_limits<std::int64_t>::max());
  check_range("--check-rows", method.checked_rows, 2, kMaxCheckedRows);
  check_range("--threads", method.threads, 0, kMaxThreads);
  if (!(method.hot_share >= 0 && method.hot_share <= 1)) {
    fail("--hot must be from 0 to 1, got {}", method.hot_share);
  }
  if (!(method.duration_ms > 0 && method.duration_ms <= kMaxDurationMs)) {
    fail("--time-ms must be above 0 and at most {}, got {}", kMaxDurationMs, method.duration_ms);
  }
  if (method.threads > 0 && request.device.kind != Device::Kind::cpu) {
    fail("--threads is for the CPU, but the device is {}", request.device.name());
  }
  return request;
}

}  // namespace

Benchmark::Benchmark(Request request)
    : request_(std::move(request)), hardware_(hardware_of(validated(request_).device)) {
  const Method& method = request_.method;
  if (method.threads > 0) hardware_.units = static_cast<int>(method.threads);
  require_memory(1);
  for (const std::string& tactic : request_.tactics) {
    if (tactic != kAllTactics) {
      add_candidate(tactic);
      continue;
    }
    for (const TacticInfo& info : list_tactics(request_.shape.spec, request_.device))
      add_candidate(info.name);
  }
  for (const std::int64_t tokens : request_.tokens) {
    schedules_.push_back(make_schedule(request_.shape, {.tokens = tokens,
                                                        .seed = derive_seed(method.seed, kRoutings),
                                                        .hot_share = method.hot_share,
                                                        .cache_bytes = hardware_.cache_bytes}));
    copies_ = std::max(copies_, schedules_.back().copies);
  }
  require_memory(copies_);
}

void Benchmark::add_candidate(const std::string& tactic) {
  if (tactic.empty()) fail("--tactic has an empty name");
  if (std::ranges::count(candidates_, tactic, &Candidate::tactic) > 0) return;
  Candidate candidate{.tactic = tactic};
  try {
    candidate.plan.emplace(request_.shape.spec, request_.device,
                           PlanOptions{.max_tokens = std::ranges::max(request_.tokens),
                                       .tactic = tactic == kAutoTactic ? "" : tactic});
    workspace_bytes_ = std::max(workspace_bytes_, candidate.plan->workspace_bytes());
  } catch (const Unsupported& refusal) {
    // A tactic's own reason is shorter than the plan's, which repeats the layer.
    const std::vector<TacticInfo> tactics = list_tactics(request_.shape.spec, request_.device);
    const auto info = std::ranges::find(tactics, tactic, &TacticInfo::name);
    candidate.refusal = info != tactics.end() && info->refusal ? *info->refusal : refusal.what();
  }
  candidates_.push_back(std::move(candidate));
}

// The host would grant too much memory, and end the process once it was used.
void Benchmark::require_memory(int copies) const {
  const Shape& shape = request_.shape;
  const double weights = static_cast<double>(shape.expert_bytes()) * shape.spec->experts;
  const double x_and_y = 2 * static_cast<double>(std::ranges::max(request_.tokens)) * shape.spec->hidden *
                         size_of(shape.spec.io_type());
  const double needed = RandomWeights::bytes_needed(shape, request_.device, copies) + x_and_y +
                        static_cast<double>(workspace_bytes_);
  const auto present = static_cast<double>(hardware_.memory_bytes);
  if (needed <= present) return;
  fail<Unsupported>(
      "the run needs {:.1f} GB, but {} has {:.1f} GB; the weights take {:.1f} GB{}, and --tp or "
      "--ep would time a shard of them",
      needed / 1e9, request_.device.name(), present / 1e9, weights / 1e9,
      copies > 1 ? fmt::format(" in each of the {} copies that keep them cold", copies) : "");
}

void Benchmark::run(const std::function<void(const Result&)>& on_result) const {
  const Method& method = request_.method;
  const RandomWeights weights(request_.shape, request_.device, copies_, derive_seed(method.seed, kWeights));
  Buffer workspace(request_.device, workspace_bytes_);
  workspace.fill(kPoison);
  for (const Schedule& schedule : schedules_) {
    Trial trial(request_.shape.spec, schedule, weights,
                {.device = request_.device,
                 .seed = derive_seed(method.seed, kInputs),
                 .checked_rows = static_cast<int>(method.checked_rows),
                 .duration_ms = method.duration_ms});
    for (const Candidate& candidate : candidates_) {
      const Layer layer = [&](const ExpertWeights& experts, const Batch& batch, void* stream) {
        if (!candidate.plan) throw Unsupported(candidate.refusal);
        return candidate.plan->run(
            experts, batch,
            {.workspace = workspace.data(), .stream = stream, .threads = static_cast<int>(method.threads)});
      };
      on_result(trial.measure(candidate.tactic, layer));
      // So that a tactic cannot pass on what the one before it left there.
      workspace.fill(kPoison);
    }
  }
}

}  // namespace moekit::bench
