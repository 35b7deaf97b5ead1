#pragma once

#include <cstddef>
#include <cstdint>

namespace moekit::cuda {

struct LaunchShape {
  std::int64_t blocks = 0;
  int threads = 0;
  std::size_t shared_bytes = 0;
  // Blocks in a cluster. More than one needs Hopper.
  int cluster = 1;
};

// Whether the current GPU runs code built for sm_90, and not the compute_80 PTX.
bool runs_sm90_code();

void launch_chained(const void* kernel, const LaunchShape& shape, const void* arguments, void* stream);

// Launches a kernel that calls `wait_for_previous_kernel` before it touches global memory. On Hopper its
// start then overlaps the end of the kernel before it.
template <typename Arguments>
void launch_chained(void (*kernel)(Arguments), const LaunchShape& shape, const Arguments& arguments,
                    void* stream) {
  launch_chained(reinterpret_cast<const void*>(kernel), shape, &arguments, stream);
}

#ifdef __CUDACC__
// Returns once the previous kernel of the stream has ended and its writes can be read.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once every block has called this or ended.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// In this order, the next kernel can already read whatever is older than this one.
__device__ inline void wait_for_previous_kernel() {
  await_previous_kernel();
  admit_next_kernel();
}
#endif

}  // namespace moekit::cuda
