#pragma once

#include "cuda/activation.cuh"
#include "cuda/decode/strand/shared.cuh"

// GEMM 1's results reach all blocks through a mailbox, with no flags and no fences: it starts as zeros, and
// each pair of values is sent inverted. Rounding never gives a NaN with all bits set, so a word of zero is
// one that has yet to come. Launches use two mailboxes in turn, and each empties the other.
namespace moekit::cuda::decode::strand {

__device__ inline unsigned* mailbox(const Arguments& arguments, int index) {
  return arguments.mail + index * (kMailBytes / sizeof(unsigned));
}

// A warp's part for its block. It also brings this launch's mailbox into L2.
__device__ inline void empty_other_mailbox(const Arguments& arguments) {
  const int own = shared_state().mailbox;
#pragma unroll 1
  for (int chunk = blockIdx.x * kWarpSize + lane_index(); chunk < kMailBytes / kChunkBytes;
       chunk += gridDim.x * kWarpSize) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<uint4*>(mailbox(arguments, own)) + chunk));
    reinterpret_cast<uint4*>(mailbox(arguments, own ^ 1))[chunk] = {};
  }
}

// The helpers activate and send a share's results. They wait for those only once all else is ready.
template <typename T>
__device__ void send(const Arguments& arguments, const Share& share) {
  constexpr int kUnitPairs = kStrandRows / 2;
  const auto* const results = reinterpret_cast<const Packed<float, 2>*>(find(arguments.phases[0].results));
  unsigned* const words = mailbox(arguments, shared_state().mailbox) + share.first_unit() * kUnitPairs;
  const unsigned pairs = share.units() * kUnitPairs;
#pragma unroll 1
  for (unsigned pair = threadIdx.x - kMultipliers;; pair += kHelpers) {
    const unsigned place = (pair / kUnitPairs << arguments.gates) * kUnitPairs + pair % kUnitPairs;
    if (pair < kHelpers) Multiplied::join();
    if (pair >= pairs) return;
    const Packed<float, 2> gate = results[place];
    Packed<float, 2> up = results[place + arguments.gates * kUnitPairs];
    activate(arguments.gemms[0].activation, gate.values, up.values);
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(words + pair),
                 "r"(~round_pair<T>(up.values[0], up.values[1]))
                 : "memory");
  }
}

}  // namespace moekit::cuda::decode::strand
