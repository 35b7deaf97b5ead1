#pragma once

#include "cuda/decode/strand/arguments.h"
#include "cuda/formats/fragment.cuh"
#include "cuda/launch.h"
#include "cuda/sm90/barriers.cuh"

// What the warps of a block share, and how they divide their work.
namespace moekit::cuda::decode::strand {

// In threads. The first warps of a block multiply, and the next two help them.
inline constexpr int kMultipliers = kPlaces * kWarpSize;
inline constexpr int kHelpers = 2 * kWarpSize;

// Live slots are those of this shard's experts. They are numbered in their order, as rows.
struct Routing {
  int experts[kMostSlots];
  int slots[kMostSlots];
  int rows;
  // 2^18 / rows, rounded up.
  int inverse_rows;
  // As bits.
  unsigned live_slots;
  unsigned identity_slots;
};

struct SharedState {
  // See math.cuh.
  alignas(1024) unsigned char token_tiles[2][2][8 * kLineBytes];
  float4 products[2][kPlaces][8];

  sm90::Barrier full[kMostStages];
  sm90::Barrier empty[kMostStages];
  Routing routing;
  // The order in which this block arrived, which names its columns of y.
  int arrival;
  int mailbox;
  // The shares of GEMM 1 that this block has taken. The first is known with the routing, and may lie past the
  // last one. The others are known once `shares_listed` has completed.
  std::uint16_t shares[kMostBlocks];
  int share_count;
  sm90::Barrier shares_listed;
  // For each GEMM and row of inputs, if it needs the bits of its largest magnitude.
  unsigned largest[2][kMostSlots];
  // For each token, those of its slots and then that of its addend.
  float term_weights[2 * kMostSlots];
};
static_assert(sizeof(SharedState) <= kFixedBytes);

extern __shared__ __align__(1024) unsigned char shared_bytes[];

__device__ inline SharedState& shared_state() { return *reinterpret_cast<SharedState*>(shared_bytes); }

template <typename T>
__device__ T* find(SharedArray<T> array) {
  return reinterpret_cast<T*>(shared_bytes + array.offset);
}

// Tells the compiler that a warp agrees on a value.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Each lane's slot: its expert, or −1.
__device__ inline int own_expert(const Slots& slots) {
  const int expert = slots.expert_of(min(lane_index(), slots.count - 1));
  return lane_index() < slots.count ? expert : -1;
}

// A named barrier for kThreads threads.
template <int kName, int kThreads>
struct Meeting {
  static __device__ void join() {
    __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"n"(kName), "n"(kThreads) : "memory");
  }
  static __device__ void pass() { asm volatile("bar.arrive %0, %1;" ::"n"(kName), "n"(kThreads) : "memory"); }
};

// The sums of a share are stored.
using Multiplied = Meeting<3, kMultipliers + kHelpers>;

// A place in the ring, with the parity of the lap.
struct Cursor {
  int slot = 0;
  int parity = 0;

  __device__ void advance(const Arguments& arguments) {
    if (++slot < arguments.stages) return;
    slot = 0;
    parity ^= 1;
  }
  template <typename Math>
  [[nodiscard]] __device__ const unsigned char* piece(int place) const {
    return shared_bytes + kFixedBytes + (slot * kPlaces + place) * Math::kPieceBytes;
  }
};

struct Strand {
  // Of its live slot.
  int row;
  // 0 for the gate.
  int half;
  int first_output;
};

// The strands that one block multiplies. In GEMM 1 those are consecutive ones, each of the gate followed by
// its partner. In GEMM 2 they are all that add to some columns of y.
class Share {
 public:
  __device__ Share(const Arguments& arguments, int gemm, int index, int rows)
      : arguments_(&arguments), gemm_(gemm) {
    const int units = arguments.phases[gemm].strands.value() * (gemm == 0 ? rows : 1);
    const int most = (units + arguments.blocks.value() - 1) / arguments.blocks;
    first_unit_ = index * most;
    units_ = max(min(units - first_unit_, most), 0);
    strands_ = gemm == 0 ? units_ << arguments.gates : units_ * rows;
  }

  [[nodiscard]] __device__ int gemm() const { return gemm_; }
  [[nodiscard]] __device__ int strands() const { return strands_; }
  // A unit is 16 outputs: of one slot in GEMM 1, and of all in GEMM 2.
  [[nodiscard]] __device__ int first_unit() const { return first_unit_; }
  [[nodiscard]] __device__ int units() const { return units_; }

  [[nodiscard]] __device__ Strand operator[](int index) const {
    if (gemm_ == 0) {
      const FastDivisor& strands = arguments_->phases[0].strands;
      const int unit = first_unit_ + (index >> arguments_->gates);
      const int row = unit / strands;
      return {row, index & arguments_->gates, (unit - row * strands.value()) * kStrandRows};
    }
    const Routing& routing = shared_state().routing;
    const int unit = index * routing.inverse_rows >> 18;
    return {index - unit * routing.rows, 0, (first_unit_ + unit) * kStrandRows};
  }

 private:
  const Arguments* arguments_;
  int gemm_;
  int first_unit_;
  int units_;
  int strands_;
};

// The strands that are multiplied side by side. The fewer they are, the more pieces of each lie in a stage,
// in adjacent places.
struct Round {
  int strands;
  int shift;

  __device__ explicit Round(int count) : strands(count), shift(strands <= 2 ? 2 : strands <= 4 ? 1 : 0) {}

  [[nodiscard]] __device__ int stage_pieces() const { return 1 << shift; }
  [[nodiscard]] __device__ int strand_at(int place) const { return place >> shift; }
  [[nodiscard]] __device__ int piece_at(int place) const { return place & (stage_pieces() - 1); }
};

}  // namespace moekit::cuda::decode::strand
