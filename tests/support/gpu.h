#pragma once

#include <functional>

#include "cuda/runtime.h"
#include "moekit/device.h"

// What tests need of the CUDA runtime. In a build without CUDA these throw if they need a GPU.
namespace moekit::test {

const cuda::DeviceInfo& gpu_info();

// The memory that is allocated now: by this process on the CPU, and by all processes on a GPU.
std::size_t bytes_in_use(Device device);

// Captures what `enqueue` puts on the stream that it is given, and returns a function that replays that and
// waits. The capture fails if `enqueue` allocates or waits.
std::function<void()> capture_graph(const std::function<void(void* stream)>& enqueue);

// Lets each function put work on a stream of its own, and waits for both.
void run_side_by_side(const std::function<void(void* stream)>& first,
                      const std::function<void(void* stream)>& second);

}  // namespace moekit::test
