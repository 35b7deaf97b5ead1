#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bench/result.h"
#include "bench/workload.h"

namespace moekit::bench {

// Runs the layer once on `stream`, and returns the kernel's name. Throws Unsupported if it cannot.
using Layer = std::function<std::string_view(const ExpertWeights&, const Batch&, void* stream)>;

struct TrialOptions {
  Device device{};
  std::uint64_t seed = 0;
  int checked_rows = 0;
  double duration_ms = 0;
  bool eager = false;
  bool stages = false;
};

// Records the worst checked row's error in `result`, and fails it if that is too large. True if it is not.
bool judge_error(const LayerSpec& spec, double error, Result& result);

// The inputs of one token count, and their expected output, for any number of tactics to be tried on.
class Trial {
 public:
  // `schedule` and `weights` must outlive it.
  Trial(const LayerSpec& spec, const Schedule& schedule, const RandomWeights& weights,
        const TrialOptions& options);

  // Checks the output before the timed replays and after them. Throws only if the device is lost.
  Result measure(const std::string& tactic, const Layer& layer);

  // Computes the expected output now. Otherwise the first `measure` does.
  void prepare();
  // False if a tactic has written over the checked inputs or their weights since.
  [[nodiscard]] bool inputs_are_intact() const;
  // That of the call whose output is checked.
  [[nodiscard]] Batch batch() const { return batches_.batch(schedule_.calls.back().routing); }

 private:
  [[nodiscard]] std::vector<double> reference_rows(std::span<double> slack) const;
  void check_and_time(const Layer& layer, Result& result);
  // Records the error of y in `result`, and whether it fails.
  bool passes(Result& result);

  LayerSpec spec_;
  const Schedule& schedule_;
  const RandomWeights& weights_;
  TrialOptions options_;
  RandomBatches batches_;
  std::vector<std::int64_t> checked_tokens_;
  std::vector<double> expected_;
  std::vector<double> slack_;
};

}  // namespace moekit::bench
