#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/run.h"

namespace moekit::bench {

enum class Verdict : std::uint8_t {
  same,    // within the threshold
  faster,  // beyond both the threshold and the noise
  noisy,   // beyond the threshold, but within the noise
  slower,
  broken,   // it had a time, and now has none, or a run was cut short before it
  fixed,    // it had none, and now has
  dropped,  // the new run did not ask for it
  added,
};

std::string_view name_of(Verdict verdict);
constexpr bool is_regression(Verdict verdict) {
  return verdict == Verdict::slower || verdict == Verdict::broken;
}

// One layer, tactic and token count, in either run or both.
struct Change {
  std::int64_t tokens = 0;
  std::string label{};
  std::optional<double> old_us{};
  std::optional<double> new_us{};
  // As a fraction of the time. Nothing if a run had a single replay.
  std::optional<double> noise{};
  Verdict verdict = Verdict::same;
  std::string note{};
};

struct Comparison {
  std::vector<Change> changes;
  // What makes the runs hard to compare.
  std::vector<std::string> warnings;
};

// `threshold` is a fraction. Throws InvalidInput if the runs have nothing in common.
Comparison compare(const Run& before, const Run& after, double threshold);

}  // namespace moekit::bench
