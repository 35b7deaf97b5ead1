#include "cuda/graph.h"

#include "cuda/api.h"

namespace moekit::cuda {
namespace {

template <typename Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroy {
  void operator()(Handle handle) const { kDestroy(handle); }
};

template <typename Handle, cudaError_t (*kDestroy)(Handle)>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, kDestroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  return Event(event);
}

Graph capture(cudaStream_t stream, const std::function<void(void*)>& enqueue) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting to capture a graph");
  cudaGraph_t graph = nullptr;
  try {
    enqueue(stream);
  } catch (...) {
    // A capture left open would fail every later call of this thread.
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  return Graph(graph);
}

}  // namespace

struct TimedGraph::State {
  int index = 0;
  Stream stream;
  GraphExec graph;
};

TimedGraph::TimedGraph(int index, const std::function<void(void*)>& enqueue)
    : state_(std::make_unique<State>()) {
  const DeviceGuard guard(index);
  state_->index = index;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  state_->stream.reset(stream);
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, capture(stream, enqueue).get(), 0), "instantiating a graph");
  state_->graph.reset(graph);
  check(cudaGraphUpload(graph, stream), "uploading a graph");
}

TimedGraph::~TimedGraph() = default;

std::vector<double> TimedGraph::replay(int count) const {
  const DeviceGuard guard(state_->index);
  cudaStream_t stream = state_->stream.get();
  std::vector<Event> marks(count + 1);
  for (Event& mark : marks) mark = make_event();

  check(cudaEventRecord(marks[0].get(), stream), "recording an event");
  for (int done = 1; done <= count; ++done) {
    check(cudaGraphLaunch(state_->graph.get(), stream), "launching a graph");
    check(cudaEventRecord(marks[done].get(), stream), "recording an event");
  }
  check(cudaStreamSynchronize(stream), "replaying a graph");

  std::vector<double> microseconds(count);
  for (int index = 0; index < count; ++index) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, marks[index].get(), marks[index + 1].get()), "reading a time");
    microseconds[index] = 1e3 * milliseconds;
  }
  return microseconds;
}

}  // namespace moekit::cuda
