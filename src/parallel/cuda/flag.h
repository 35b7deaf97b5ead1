#pragma once

namespace moekit::parallel {

// Has the current GPU write mapped host memory, in the stream's order. An error shows in the next CUDA call.
void set_flag_from_gpu(int* flag, int value, void* stream) noexcept;

}  // namespace moekit::parallel
