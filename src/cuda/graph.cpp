#include "cuda/graph.h"

#include "cuda/capture.h"

namespace moekit::cuda {

struct TimedGraph::State {
  int index = 0;
  std::function<void(void*)> enqueue;
  Stream stream;
  GraphExec graph;
};

TimedGraph::TimedGraph(int index, const std::function<void(void*)>& enqueue, bool eager) {
  const DeviceGuard guard(index);
  state_ = std::make_unique<State>(State{index, enqueue, make_stream(), nullptr});
  if (!eager) state_->graph = instantiate(capture(state_->stream.get(), enqueue), state_->stream.get());
}

TimedGraph::~TimedGraph() = default;

std::vector<double> TimedGraph::replay(int count) const {
  const DeviceGuard guard(state_->index);
  cudaStream_t stream = state_->stream.get();
  std::vector<Event> marks(count + 1);
  for (Event& mark : marks) mark = make_event();

  check(cudaEventRecord(marks[0].get(), stream), "recording an event");
  for (int done = 1; done <= count; ++done) {
    if (state_->graph) {
      check(cudaGraphLaunch(state_->graph.get(), stream), "launching a graph");
    } else {
      state_->enqueue(stream);
    }
    check(cudaEventRecord(marks[done].get(), stream), "recording an event");
  }
  check(cudaStreamSynchronize(stream), "replaying the launches");
  return intervals(marks);
}

}  // namespace moekit::cuda
