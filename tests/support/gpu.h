#pragma once

#include <functional>

#include "cuda/runtime.h"

// What tests need of the CUDA runtime. In a build without CUDA these throw.
namespace moekit::test {

const cuda::DeviceInfo& gpu_info();

// Captures what `enqueue` puts on the stream that it is given, and returns a function that replays that and
// waits. The capture fails if `enqueue` allocates or waits.
std::function<void()> capture_graph(const std::function<void(void* stream)>& enqueue);

}  // namespace moekit::test
