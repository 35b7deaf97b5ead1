#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cuda/api.h"

// Owned streams, events and graphs, for the code that times launches.
namespace moekit::cuda {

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

Event make_event();
Stream make_stream();
Graph capture(cudaStream_t stream, const std::function<void(void* stream)>& enqueue);
// Also uploads it, so that its first launch is like the later ones.
GraphExec instantiate(const Graph& graph, cudaStream_t stream);
// The microseconds from each recorded event to the next.
std::vector<double> intervals(const std::vector<Event>& marks);

}  // namespace moekit::cuda
