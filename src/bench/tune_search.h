#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/timing.h"
#include "bench/tune_probes.h"
#include "bench/workload.h"
#include "moekit/plan.h"

namespace moekit::bench {

struct TuneOptions {
  Device device{};
  // Tactics or back ends to keep to. Empty takes all.
  std::vector<std::string> tactics{};
  std::int64_t seed = 0;
  // For each contender in each bucket.
  double duration_ms = 12;
  std::int64_t checked_rows = 3;
  // 0 takes OpenMP's default.
  std::int64_t threads = 0;

  void validate() const;
};

// How far a tactic came in one bucket.
enum class Outcome : std::uint8_t {
  fastest,
  timed,     // in the race, for one round at least
  screened,  // one call showed it far behind
  not_run,   // smaller buckets showed that it cannot win
  refused,
  failed,  // its output is wrong, or the device reported an error
};

std::string_view name_of(Outcome outcome);

struct Attempt {
  std::string tactic{};
  Outcome outcome = Outcome::not_run;
  std::string reason{};
  // Of one call.
  std::optional<Timing> timing{};
  std::optional<double> error{};
  bool cost_models_choice = false;
  // Only the fastest has it measured; see first_gemm_share.
  double first_gemm_share = 1;
};

struct BucketResult {
  int tokens = 0;
  std::vector<Attempt> attempts{};
  // The average call's work: see Schedule.
  double flops = 0;
  double bytes = 0;

  // Null if no tactic ran and was right.
  [[nodiscard]] const Attempt* winner() const;
  // The time of the cost model's choice over the winner's, if both were timed.
  [[nodiscard]] std::optional<double> cost_model_ratio() const;
};

// Finds the fastest right tactic of one layer, bucket by bucket, on one set of weights.
class TacticSearch {
 public:
  // Throws Unsupported if it cannot run these tensors.
  using Run = std::function<void(const ExpertWeights&, const Batch&, const Execution&)>;

  // Throws Unsupported, before any work, if no tactic takes the layer or it does not fit the device's memory.
  TacticSearch(const Shape& shape, const std::vector<int>& buckets, const TuneOptions& options);

  // Enters a tactic that no back end lists.
  void add(std::string tactic, Run run);

  // `tokens` is one of the buckets. Take them in rising order: each tells which tactics the next can skip.
  BucketResult search(int tokens);

 private:
  struct Candidate {
    std::string tactic;
    Run run;
    // What its latest screening showed.
    int screened_tokens = 0;
    double screened_us = 0;
    double screened_ratio = 0;
    bool retired = false;
  };
  class Bucket;

  void require_memory(int copies, std::size_t workspace_bytes, int tokens) const;

  Shape shape_;
  TuneOptions options_;
  Plan cost_model_;
  std::vector<Candidate> candidates_;
  std::vector<Attempt> refusals_;
  std::map<int, Schedule> schedules_;
  std::optional<RandomWeights> weights_;
  std::optional<Probes> probes_;
  Buffer workspace_;
};

}  // namespace moekit::bench
