#include "support/gpu.h"

#include <memory>

#include "cuda/graph.h"
#include "moekit/error.h"

namespace moekit::test {

#if MOEKIT_WITH_CUDA

const cuda::DeviceInfo& gpu_info() { return cuda::device_info(0); }

std::function<void()> capture_graph(const std::function<void(void* stream)>& enqueue) {
  return [graph = std::make_shared<cuda::TimedGraph>(0, enqueue)] { static_cast<void>(graph->replay(1)); };
}

#else

const cuda::DeviceInfo& gpu_info() { throw Unsupported("moekit was built without CUDA"); }

std::function<void()> capture_graph(const std::function<void(void* stream)>& /*enqueue*/) {
  throw Unsupported("moekit was built without CUDA");
}

#endif

}  // namespace moekit::test
