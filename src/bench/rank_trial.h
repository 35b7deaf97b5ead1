#pragma once

#include <map>
#include <string>
#include <vector>

#include "bench/request.h"
#include "bench/workload.h"
#include "parallel/transport.h"

namespace moekit::bench {

// A Trial on real ranks. All draw the same tokens, and each brings its own run of them to the layer. Every
// rank makes each call, and gets the same result.
class RankTrial {
 public:
  // `schedule` is that of the `whole` layer, and `weights` are this rank's shard. All must outlive it.
  RankTrial(parallel::Transport& host, const Shape& whole, const Schedule& schedule,
            const RandomWeights& weights, const Method& method, Device device);

  // The work that it reports is the mean rank's.
  Result measure(const std::string& tactic, const ParallelPlan& plan, bool fp8, bool in_graph);

 private:
  // The checked tokens' rows, and the slack of each.
  struct Expected {
    std::vector<double> rows;
    std::vector<double> slack;
  };

  [[nodiscard]] Batch own_batch(int routing) const;
  [[nodiscard]] Expected shard_reference(const Shard& shard, bool fp8) const;
  [[nodiscard]] Expected whole_reference(const Shard& shard, bool fp8) const;
  [[nodiscard]] double worst_error(const Expected& expected) const;
  // Each replay takes as long as its slowest rank.
  [[nodiscard]] Replay in_step(Replay replay) const;

  parallel::Transport& host_;
  const Shape& whole_;
  const Schedule& schedule_;
  const RandomWeights& weights_;
  const Method& method_;
  Device device_;
  RandomBatches batches_;
  std::int64_t first_token_;
  std::int64_t tokens_;
  std::vector<std::int64_t> checked_tokens_;
  // By whether the tokens travel as FP8.
  std::map<bool, Expected> expected_;
};

}  // namespace moekit::bench
