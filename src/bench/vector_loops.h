#pragma once

#include <cstddef>

// Loops that keep one CPU thread at a limit of the hardware, in its widest vectors.
namespace moekit::bench {

// Reads `count` floats as `streams` runs side by side, and returns a value that depends on them all.
// `count` is a multiple of 64·streams.
float read_floats(const float* data, std::size_t count, int streams);

// Returns the FLOPs that it did, all in fp32 multiply-adds.
double multiply_add(int rounds);

}  // namespace moekit::bench
