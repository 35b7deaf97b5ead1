#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/sm90/arguments.h"
#include "cuda/sm90/barriers.cuh"
#include "cuda/sm90/block_sort.cuh"
#include "cuda/sm90/wgmma.cuh"

// What the warps of one block share.
namespace moekit::cuda::sm90 {

// A tactic's Shape, as constants that device code can read.
template <int kTactic>
struct Tile {
  static constexpr int kBlocks = kShapes[kTactic].blocks;
  static constexpr int kConsumers = kShapes[kTactic].consumers;
  static constexpr bool kTakeTurns = kShapes[kTactic].take_turns;
  static constexpr int kTokens = kShapes[kTactic].tokens;
  static constexpr int kSlabs = kShapes[kTactic].slabs;
  static constexpr int kStages = kShapes[kTactic].stages;
  static constexpr int kOwnSortSlots = kShapes[kTactic].own_sort_slots;

  // The consumers that work on one tile, and the weight rows of each.
  static constexpr int kSharers = kTakeTurns ? 1 : kConsumers;
  static constexpr int kConsumerRows = kBlocks * kBlockRows;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;

  static constexpr int kSlabDepth = 64;
  static constexpr int kStageDepth = kSlabs * kSlabDepth;
  // A slab holds the weights' lines, then the tokens'.
  static constexpr int kWeightBytes = kSharers * kConsumerRows * kLineBytes;
  static constexpr int kSlabBytes = kWeightBytes + kTokens * kLineBytes;
  static constexpr int kStageBytes = kSlabs * kSlabBytes;

  // Room for 16 tokens of fp32 sums or 32 of rounded ones, with their padding.
  static constexpr int kStagingBytes = 32 * (2 * kConsumerRows + kChunkBytes);

  static __device__ int stages_of(const Gemm& gemm) { return ceil_div(gemm.depth, kStageDepth); }
};

// One token tile times one weight tile of one GEMM.
struct Work {
  static constexpr int kNone = -1;

  TokenTile tokens;
  int gemm;
  int token_tile;
  int weight_tile;
};

inline constexpr int kQueueLength = 8;
inline constexpr int kTokenLoaders = 2 * kWarpSize;

template <typename Tile>
struct SharedState {
  // The swizzle repeats every 1024 bytes.
  alignas(1024) unsigned char stages[Tile::kStages][Tile::kStageBytes];
  alignas(16) unsigned char staging[Tile::kConsumers][Tile::kStagingBytes];
  Work queue[kQueueLength];
  BlockSort<Tile::kOwnSortSlots> sort;

  Barrier stage_full[Tile::kStages];
  Barrier stage_empty[Tile::kStages];
  // A piece of work is announced to all warps, stored by the consumers, then retired by the reporter.
  Barrier announced[kQueueLength];
  Barrier stored[kQueueLength];
  Barrier retired[kQueueLength];
  Barrier turn[Tile::kConsumers];

  __device__ void init_barriers() {
    constexpr int kWarps = kWarpgroupThreads / kWarpSize;
    const int index = threadIdx.x;
    if (index < Tile::kStages) {
      stage_full[index].init(1 + kTokenLoaders);
      stage_empty[index].init(Tile::kSharers * kWarps);
    }
    if (index < kQueueLength) {
      announced[index].init(1);
      stored[index].init(Tile::kConsumers * kWarps);
      retired[index].init(1);
    }
    if (index < Tile::kConsumers) turn[index].init(kWarps);
    publish_barriers();
  }

  [[nodiscard]] __device__ std::uint32_t slab_address(int stage, int slab) const {
    return shared_address(stages) + stage * Tile::kStageBytes + slab * Tile::kSlabBytes;
  }

  // Calls visit(work, its place in the queue) for each piece that the block claims.
  template <typename Visit>
  __device__ void for_each_work(Visit visit) {
    for (RingCursor<kQueueLength> cursor;; cursor.advance()) {
      announced[cursor.slot].wait(cursor.parity);
      const Work work = queue[cursor.slot];
      if (work.gemm == Work::kNone) return;
      visit(work, cursor);
    }
  }
};

}  // namespace moekit::cuda::sm90
