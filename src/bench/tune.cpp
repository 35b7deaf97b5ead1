#include "bench/tune.h"

#include <algorithm>
#include <cmath>

#include "bench/tune_output.h"
#include "layer/fail.h"
#include "plan/devices.h"

namespace moekit::bench {

void CostModelLoss::add(double ratio, const Shape& shape, int tokens) {
  ++buckets;
  log_sum += std::log(ratio);
  if (ratio <= worst) return;
  worst = ratio;
  worst_case = fmt::format("{} tokens of {}", tokens, shape.spec.describe());
}

double CostModelLoss::geometric_mean() const { return std::exp(log_sum / buckets); }

TuneSummary tune(const std::vector<TuneJob>& jobs, const TuneOptions& options, const TuneFiles& files,
                 TuneListener& listener) {
  const TableOutput table(files.table);
  std::optional<CandidateOutput> candidates;
  if (files.candidates) candidates.emplace(*files.candidates);

  TuneSummary summary;
  for (const TuneJob& job : jobs) {
    const auto key = [&](int tokens) {
      return TableKey{device_model(options.device), LayerKey::of(job.shape.spec, job.shape.routed_ids),
                      tokens};
    };
    std::vector<int> buckets = job.buckets;
    const std::set<TableKey> finished = files.retune ? std::set<TableKey>() : table.finished();
    const auto already_tuned =
        static_cast<int>(std::erase_if(buckets, [&](int tokens) { return finished.contains(key(tokens)); }));
    summary.already_tuned += already_tuned;
    listener.starting(job, already_tuned);
    if (buckets.empty()) continue;

    std::optional<TacticSearch> search;
    try {
      search.emplace(job.shape, buckets, options);
    } catch (const Unsupported& refusal) {
      summary.untunable += static_cast<int>(buckets.size());
      listener.cannot_tune(job, refusal.what());
      continue;
    }
    for (const int tokens : buckets) {
      // Another tuner may have come first.
      if (!files.retune && table.finished().contains(key(tokens))) {
        ++summary.already_tuned;
        continue;
      }
      const BucketResult result = search->search(tokens);
      if (result.winner() != nullptr) {
        table.save(table_row(key(tokens), result), files.retune);
        ++summary.tuned;
      } else if (std::ranges::count(result.attempts, Outcome::failed, &Attempt::outcome) > 0) {
        ++summary.failed;
      } else {
        ++summary.untunable;
      }
      if (candidates) candidates->save(key(tokens), result);
      if (const auto ratio = result.cost_model_ratio()) summary.loss.add(*ratio, job.shape, tokens);
      listener.searched(result);
    }
  }
  return summary;
}

}  // namespace moekit::bench
