#pragma once

#include <functional>
#include <string>
#include <vector>

namespace moekit::cuda {

struct LaunchTimes {
  // Of each launch, in order: "combine" for `combine_kernel<T>`.
  std::vector<std::string> names;
  // [replay][launch]
  std::vector<std::vector<double>> microseconds;
};

// Captures what `enqueue` launches, and replays it with an event between each two launches, so that none
// overlaps the next.
LaunchTimes time_launches(int index, const std::function<void(void* stream)>& enqueue, int replays);

}  // namespace moekit::cuda
