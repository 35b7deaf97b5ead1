#pragma once

#include <span>
#include <string>

#include "bench/benchmark.h"

namespace moekit::bench {

// Rises when a key changes its meaning or goes away.
inline constexpr int kResultsFormatVersion = 1;

// `results` are those known so far.
std::string results_json(const Benchmark& benchmark, std::span<const Result> results);

}  // namespace moekit::bench
