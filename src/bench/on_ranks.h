#pragma once

#include <optional>

#include "bench/benchmark.h"

// The benchmark on the processes that mpirun started.
namespace moekit::bench {

Communicator join_ranks(const Method& method);

// Ranks take a machine's GPUs in turn. By default it is the best kind of device.
Device device_of_rank(std::optional<Device> device, const Communicator& ranks);

// As `run_benchmark`, and every rank's listener hears the same rows. Before the outline, all ranks throw
// alike.
void run_on_ranks(Request request, const Communicator& ranks, const Listener& listener);

}  // namespace moekit::bench
