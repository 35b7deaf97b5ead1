#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/counters.cuh"

// How the warps of a block wait for each other.
namespace moekit::cuda::sm90 {

inline constexpr int kWarpgroupThreads = 128;

// An mbarrier. A phase ends when all arrivals, and all announced bytes, are in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive(int count = 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }
  // Without a branch, which would cost the caller its uniform registers.
  __device__ void arrive_once_per_warp() {
    asm volatile(
        "{\n\t.reg .pred elected;\n\t"
        "elect.sync _|elected, 0xFFFFFFFF;\n\t"
        "@elected mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(address())
        : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Waits for the end of a phase of this parity. On a fresh barrier, parity 1 passes at once.
  // The long time limit lets the warp sleep; by default it would spin, and take issue slots from others.
  __device__ void wait(int parity) {
    asm volatile(
        "{\n\t.reg .pred done;\n"
        "again:\n\t"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 1000000;\n\t"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  [[nodiscard]] __device__ std::uint32_t address() const { return shared_address(this); }

 private:
  std::uint64_t state_;
};

// True in one lane of the warp. Told so, ptxas issues a TMA copy without a loop over the lanes.
__device__ inline bool is_elected() {
  int elected;
  asm volatile("{\n\t.reg .pred one;\n\telect.sync _|one, 0xFFFFFFFF;\n\tselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

// Lets TMA see what this thread has written to shared memory, fresh barriers included.
__device__ inline void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A position in a ring of kLength slots, with the parity of the lap.
template <int kLength>
struct RingCursor {
  int slot = 0;
  int parity = 0;

  __device__ void advance() {
    if (++slot < kLength) return;
    slot = 0;
    parity ^= 1;
  }
  [[nodiscard]] __device__ RingCursor previous() const {
    return slot == 0 ? RingCursor{kLength - 1, parity ^ 1} : RingCursor{slot - 1, parity};
  }
  __device__ void skip(unsigned count) {
    count += slot;
    slot = static_cast<int>(count % kLength);
    parity ^= static_cast<int>(count / kLength % 2);
  }
};

__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroupThreads) : "memory");
}

__device__ inline void sync_consumers() {
  asm volatile("bar.sync 3, %0;" ::"n"(2 * kWarpgroupThreads) : "memory");
}

}  // namespace moekit::cuda::sm90
