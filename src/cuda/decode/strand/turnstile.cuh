#pragma once

#include "cuda/decode/strand/arguments.h"

namespace moekit::cuda::decode::strand {

// Hands out the shares of GEMM 1, each to one block that is running. All blocks need all of those, so a share
// that waited for a block which has yet to start could deadlock a GPU that others use too.
//
// It is one word, which counts the blocks that have arrived, the shares that are taken, and the launches.
class Turnstile {
 public:
  __device__ explicit Turnstile(const Arguments& arguments)
      : word_(arguments.turnstile), blocks_(arguments.blocks.value()) {}

  // Counts this block and takes a share, if any is left.
  __device__ void arrive() { found_ = atomicAdd(word_, kArrival + kShare); }

  [[nodiscard]] __device__ int arrival() const { return found_ % kShare; }
  [[nodiscard]] __device__ int share() const { return taken(found_); }
  [[nodiscard]] __device__ int launch() const { return found_ / kLaunch; }

  // Writes down the shares that this block takes from latecomers, and returns how many. The next launch must
  // not start before that.
  __device__ int take_leftovers(std::uint16_t* shares) const {
    if (arrival() == blocks_ - 1) {
      atomicExch(word_, (launch() + 1) * kLaunch);
      __threadfence();
      return 0;
    }
    int count = 0;
    for (int patience = kPatience;; --patience) {
      const unsigned now = *static_cast<volatile unsigned*>(word_);
      if (now / kLaunch != launch() || taken(now) >= blocks_) return count;
      if (patience > 0 || atomicCAS(word_, now, now + kShare) != now) continue;
      shares[count++] = taken(now);
      patience = kPatience;
    }
  }

 private:
  static constexpr unsigned kArrival = 1;
  static constexpr unsigned kShare = 4 * kMostBlocks;
  static constexpr unsigned kLaunch = kShare * kShare;
  // In trips to L2. On an idle GPU, all blocks arrive within a few.
  static constexpr int kPatience = 16;

  static __device__ int taken(unsigned word) { return word / kShare % kShare; }

  unsigned* word_;
  int blocks_;
  unsigned found_ = 0;
};

}  // namespace moekit::cuda::decode::strand
