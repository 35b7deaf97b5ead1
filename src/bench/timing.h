#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "moekit/device.h"

namespace moekit::bench {

// Runs some work `count` times, back to back, and returns the microseconds of each.
using Replay = std::function<std::vector<double>(int count)>;

// On a GPU, `work` is called once, to capture a CUDA graph. On the CPU it is called for each replay.
Replay record(Device device, const std::function<void(void* stream)>& work);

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
