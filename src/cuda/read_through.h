#pragma once

#include <cstddef>

namespace moekit::cuda {

inline constexpr std::size_t kReadBlockBytes = 32 << 10;

// Reads every byte as fast as the current GPU can. `bytes` is a multiple of kReadBlockBytes.
void read_through(void* data, std::size_t bytes, void* stream);

}  // namespace moekit::cuda
