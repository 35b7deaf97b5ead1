#pragma once

#include <functional>
#include <memory>
#include <vector>

namespace moekit::cuda {

// Work captured once in a CUDA graph, so that timing it leaves out the host's launches.
class TimedGraph {
 public:
  // `enqueue` is given the cudaStream_t to launch on. If `eager`, nothing is captured, and each replay
  // calls it again.
  TimedGraph(int index, const std::function<void(void* stream)>& enqueue, bool eager = false);
  TimedGraph(const TimedGraph&) = delete;
  TimedGraph& operator=(const TimedGraph&) = delete;
  ~TimedGraph();

  // Replays it back to back, waits, and returns the microseconds of each replay.
  [[nodiscard]] std::vector<double> replay(int count) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moekit::cuda
