#pragma once

#include <functional>

#include "bench/benchmark.h"

namespace moekit::bench {

// `run_benchmark` in a child process. If that crashes, hangs or loses the device, the rows of its step fail,
// and a new child goes on after them. `on_wait` is called a few times a second while nothing else happens.
//
// It forks, so this process must not have used CUDA or started OpenMP's threads.
void run_in_worker(const Request& request, const Listener& listener, const std::function<void()>& on_wait);

}  // namespace moekit::bench
