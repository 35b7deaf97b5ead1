#pragma once

// How the blocks of one launch wait for each other.
namespace moekit::cuda {

__device__ inline unsigned read_acquiring(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Adds 1 to a counter that returns to zero after `period` steps, and so is ready for the next launch.
__device__ inline unsigned count_around(unsigned* counter, unsigned period) {
  return atomicInc(counter, period - 1);
}

// Orders all writes that this thread has seen before its next count.
__device__ inline void release_writes() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

__device__ inline void wait_for_count(const unsigned* counter, unsigned count) {
  while (read_acquiring(counter) < count) {
  }
}

}  // namespace moekit::cuda
