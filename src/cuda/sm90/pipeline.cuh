#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/sm90/arguments.h"
#include "cuda/sm90/barriers.cuh"
#include "cuda/sm90/block_sort.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sums.cuh"

// What the warps of one block share.
namespace moekit::cuda::sm90 {

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
inline constexpr int kTokenLoaders = 2 * kWarpSize;
inline constexpr int kQueueLength = 8;
inline constexpr int kSharedLimit = 227 * 1024;

// The sizes of one kernel. `Operands` has the family, the 16-bit type of the results, and the weights' bits.
template <typename Operands, int kTactic>
struct Tile : Operands {
  static constexpr Family kFamily = Operands::kFamily;
  static constexpr int kBlocks = shape_of(kFamily, kTactic).blocks;
  static constexpr bool kTakeTurns = shape_of(kFamily, kTactic).take_turns;
  static constexpr int kTokens = shape_of(kFamily, kTactic).tokens;
  static constexpr int kSlabs = shape_of(kFamily, kTactic).slabs;
  static constexpr int kOwnSortSlots = shape_of(kFamily, kTactic).own_sort_slots();
  static constexpr bool kQuantized = kFamily != Family::dense;

  // The consumers that work on one tile, and its weight rows.
  static constexpr int kSharers = kTakeTurns ? 1 : kConsumers;
  static constexpr int kConsumerRows = kBlocks * kBlockRows;
  static constexpr int kRows = kSharers * kConsumerRows;

  // A stage holds the weights, then kSlabs slabs of a line for each token.
  static constexpr int kInputBytes = kFamily == Family::fp8 ? 1 : 2;
  static constexpr int kSlabDepth = kLineBytes / kInputBytes;
  static constexpr int kStageDepth = kSlabs * kSlabDepth;
  static constexpr int kWeightBytes = Operands::kBits == 4 ? kRows / 32 * kSlabs * Operands::kRecordBytes
                                                           : kRows * kStageDepth * Operands::kBits / 8;
  static constexpr int kTokensOffset = round_up(kWeightBytes, 1024);
  static constexpr int kSlabBytes = kTokens * kLineBytes;
  static constexpr int kStageBytes = kTokensOffset + kSlabs * kSlabBytes;

  // Beside it lie the tokens' scales and, for FP8 blocks, one for each 16 weight rows.
  static constexpr int kScaleBlocks = ceil_div(kStageDepth, kInputBlock);
  static constexpr int kScalesPerBlock = kTokens + (kFamily == Family::fp8 ? kRows / 16 : 0);
  static constexpr int kStageScales = kQuantized ? kScaleBlocks * kScalesPerBlock : 1;

  // Room for 16 tokens of fp32 sums or 32 of rounded ones, with their padding.
  static constexpr int kStagingBytes = 32 * (2 * kConsumerRows + kChunkBytes);
  static constexpr int kStages =
      (kSharedLimit - 1024 - kConsumers * kStagingBytes - sizeof(BlockSort<kOwnSortSlots>)) /
      (kStageBytes + kStageScales * sizeof(float));

  static __device__ int stages_of(const Gemm& gemm) { return ceil_div(gemm.depth, kStageDepth); }
};

// One token tile times one weight tile of a GEMM, or one piece of the pass before that GEMM.
struct Work {
  static constexpr int kNone = -1;

  TokenTile tokens;
  int gemm;
  int is_pass;
  int token_tile;
  // The weight tile, or the piece of the pass.
  int part;
};

template <typename Tile>
struct SharedState {
  // The swizzle repeats every 1024 bytes.
  alignas(1024) unsigned char stages[Tile::kStages][Tile::kStageBytes];
  alignas(16) unsigned char staging[kConsumers][Tile::kStagingBytes];
  alignas(16) float scales[Tile::kStages][Tile::kStageScales];
  Work queue[kQueueLength];
  BlockSort<Tile::kOwnSortSlots> sort;

  Barrier stage_full[Tile::kStages];
  Barrier stage_empty[Tile::kStages];
  // A piece of work is announced to all warps, stored by the consumers, then retired by the reporter.
  Barrier announced[kQueueLength];
  Barrier stored[kQueueLength];
  Barrier retired[kQueueLength];
  Barrier turn[kConsumers];

  __device__ void init_barriers() {
    constexpr int kWarps = kWarpgroupThreads / kWarpSize;
    const int index = threadIdx.x;
    if (index < Tile::kStages) {
      stage_full[index].init(1 + kTokenLoaders);
      stage_empty[index].init(Tile::kSharers * kWarps);
    }
    if (index < kQueueLength) {
      announced[index].init(1);
      stored[index].init(kConsumers * kWarps);
      retired[index].init(1);
    }
    if (index < kConsumers) turn[index].init(kWarps);
    publish_barriers();
  }

  [[nodiscard]] __device__ std::uint32_t weights_address(int stage) const {
    return shared_address(stages) + stage * Tile::kStageBytes;
  }
  [[nodiscard]] __device__ std::uint32_t tokens_address(int stage) const {
    return weights_address(stage) + Tile::kTokensOffset;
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

// One consumer's share of a piece of a GEMM.
template <typename Tile>
struct Piece {
  SharedState<Tile>& shared;
  RingCursor<Tile::kStages>& stage;
  const Gemm& gemm;
  TileRows rows;
  // Counted in tiles of one consumer's weight rows.
  int weight_tile;
  int consumer;

  // Where its weight rows start within a stage's.
  [[nodiscard]] __device__ int first_row() const {
    return Tile::kTakeTurns ? 0 : consumer * Tile::kConsumerRows;
  }
  [[nodiscard]] static __device__ int warp_row(int block) {
    return block * kBlockRows + threadIdx.x % kWarpgroupThreads / kWarpSize * 16;
  }
  __device__ void wait_for_stage() const { shared.stage_full[stage.slot].wait(stage.parity); }
  __device__ void release(int slot) const { shared.stage_empty[slot].arrive_once_per_warp(); }
  // Once it has waited for its last stage.
  __device__ void end_turn() const {
    if constexpr (Tile::kTakeTurns) shared.turn[consumer ^ 1].arrive_once_per_warp();
  }
};

template <typename Tile, int kWidth = Tile::kTokens>
using Sums = float[Tile::kBlocks][kWidth / 2];

}  // namespace moekit::cuda::sm90
