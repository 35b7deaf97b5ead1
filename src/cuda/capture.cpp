#include "cuda/capture.h"

namespace moekit::cuda {

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "creating an event");
  return Event(event);
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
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

GraphExec instantiate(const Graph& graph, cudaStream_t stream) {
  cudaGraphExec_t handle = nullptr;
  check(cudaGraphInstantiate(&handle, graph.get(), 0), "instantiating a graph");
  GraphExec executable(handle);
  check(cudaGraphUpload(handle, stream), "uploading a graph");
  return executable;
}

std::vector<double> intervals(const std::vector<Event>& marks) {
  std::vector<double> microseconds;
  for (std::size_t next = 1; next < marks.size(); ++next) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, marks[next - 1].get(), marks[next].get()), "reading a time");
    microseconds.push_back(1e3 * milliseconds);
  }
  return microseconds;
}

}  // namespace moekit::cuda
