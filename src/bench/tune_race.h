#pragma once

#include <span>
#include <vector>

#include "bench/timing.h"

namespace moekit::bench {

struct Runner {
  Replay replay;
  // About one replay's time.
  double estimate_us = 0;
  // It is timed for as long as the leader, however far behind.
  bool stays = false;
};

struct RunnerTime {
  Timing timing;
  // It was not dropped on the way.
  bool finished = false;
};

// Times the runners in short turns, in an order that reverses each round, so that a clock that drifts with
// power and heat favours none. Those clearly behind drop out after each round; the others run for about
// `duration_ms` each.
std::vector<RunnerTime> race(std::span<const Runner> runners, double duration_ms);

}  // namespace moekit::bench
