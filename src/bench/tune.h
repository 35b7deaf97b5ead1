#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/tune_jobs.h"
#include "bench/tune_search.h"

namespace moekit::bench {

struct TuneFiles {
  std::string table{};
  // See CandidateOutput.
  std::optional<std::string> candidates{};
  // Tunes buckets that have a row too, and replaces that row.
  bool retune = false;
};

// What the cost model's choices lose against the tuned ones, as ratios of times.
struct CostModelLoss {
  int buckets = 0;
  double log_sum = 0;
  double worst = 0;
  std::string worst_case{};

  void add(double ratio, const Shape& shape, int tokens);
  [[nodiscard]] double geometric_mean() const;
};

// Counts are of buckets.
struct TuneSummary {
  int tuned = 0;
  int already_tuned = 0;
  int untunable = 0;
  // Those in which every tactic that ran was wrong.
  int failed = 0;
  CostModelLoss loss{};
};

class TuneListener {
 public:
  virtual ~TuneListener() = default;

  virtual void starting(const TuneJob& job, int already_tuned) = 0;
  virtual void cannot_tune(const TuneJob& job, const std::string& reason) = 0;
  // Its row has been saved by then.
  virtual void searched(const BucketResult& result) = 0;
};

// Tunes each bucket that the table lacks, and saves its row at once.
TuneSummary tune(const std::vector<TuneJob>& jobs, const TuneOptions& options, const TuneFiles& files,
                 TuneListener& listener);

}  // namespace moekit::bench
