#pragma once

#include <string>
#include <vector>

#include "bench/timing.h"

namespace moekit::bench {

// A launch on a GPU, or a phase of a run on the CPU.
struct Stage {
  std::string name;
  double time_us = 0;
};

// The stages of the average one of the `calls` alike calls that `work` makes. It runs `work` again, about a
// tenth as often as the `timed_replays` that gave the whole time.
std::vector<Stage> time_stages(Device device, const Work& work, int calls, int timed_replays);

// The share of the time that passes until GEMM 1 has ended. It is 1 if one launch runs both GEMMs.
double first_gemm_share(const std::vector<Stage>& stages);

}  // namespace moekit::bench
