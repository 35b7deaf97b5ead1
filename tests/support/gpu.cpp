#include "support/gpu.h"

#include <malloc.h>

#include <memory>

#include "cuda/graph.h"
#include "moekit/error.h"

#if MOEKIT_WITH_CUDA
#include "cuda/capture.h"
#endif

namespace moekit::test {

std::size_t bytes_in_use([[maybe_unused]] Device device) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) {
    std::size_t free = 0;
    std::size_t total = 0;
    cuda::check(cudaMemGetInfo(&free, &total), "asking for the free memory");
    return total - free;
  }
#endif
  const auto heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

#if MOEKIT_WITH_CUDA

const cuda::DeviceInfo& gpu_info() { return cuda::device_info(0); }

std::function<void()> capture_graph(const std::function<void(void* stream)>& enqueue) {
  return [graph = std::make_shared<cuda::TimedGraph>(0, enqueue)] { static_cast<void>(graph->replay(1)); };
}

void run_side_by_side(const std::function<void(void* stream)>& first,
                      const std::function<void(void* stream)>& second) {
  const cuda::Stream streams[] = {cuda::make_stream(), cuda::make_stream()};
  cuda::check(cudaDeviceSynchronize(), "waiting for earlier work");
  first(streams[0].get());
  second(streams[1].get());
  cuda::check(cudaDeviceSynchronize(), "waiting for two streams");
}

#else

const cuda::DeviceInfo& gpu_info() { throw Unsupported("moekit was built without CUDA"); }

std::function<void()> capture_graph(const std::function<void(void* stream)>& /*enqueue*/) {
  throw Unsupported("moekit was built without CUDA");
}

void run_side_by_side(const std::function<void(void* stream)>& /*first*/,
                      const std::function<void(void* stream)>& /*second*/) {
  throw Unsupported("moekit was built without CUDA");
}

#endif

}  // namespace moekit::test
