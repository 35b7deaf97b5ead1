#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "moekit/device.h"

namespace moekit::bench {

// Runs some work `count` times, back to back, and returns the microseconds of each.
using Replay = std::function<std::vector<double>(int count)>;

using Work = std::function<void(void* stream)>;

// On a GPU, unless `eager`, `work` is called once, to capture a CUDA graph. Otherwise each replay calls it.
Replay record(Device device, const Work& work, bool eager = false);

struct Timing {
  double median_us = 0;
  // The interquartile range over the median. One replay has none.
  std::optional<double> spread{};
  int replays = 0;
};

Timing summarize(std::vector<double> samples_us);

// Warms up, then replays for about `duration_ms`. `first_us` is the time of a replay just made.
Timing time_replays(const Replay& replay, double first_us, double duration_ms);

}  // namespace moekit::bench
