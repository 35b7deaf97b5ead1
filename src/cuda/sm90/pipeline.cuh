#pragma once

#include "cuda/block_sort.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/sm90/arguments.h"
#include "cuda/sm90/barriers.cuh"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/sums.cuh"

// What the warps of one block share.
namespace moekit::cuda::sm90 {

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
inline constexpr int kTokenLoaders = 2 * kWarpSize;
inline constexpr int kQueueLength = 8;
// The stages of a piece that hold its results; see bulk_store.cuh.
inline constexpr int kKeptStages = 2;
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
  static constexpr bool kBulk = shape_of(kFamily, kTactic).bulk;
  static constexpr bool kPaired = shape_of(kFamily, kTactic).paired;
  static constexpr int kCluster = shape_of(kFamily, kTactic).cluster();
  static constexpr bool kTakesAllRegisters = shape_of(kFamily, kTactic).takes_all_registers();
  // Whether it can take GEMM 2 in stripes.
  static constexpr bool kStriped = !kTakesAllRegisters || (kFamily == Family::dense && !kBulk);
  static constexpr bool kFused = kFamily == Family::fp8_fused;
  // Whether the kernel runs the input passes, and loads their scales stage by stage.
  static constexpr bool kQuantized = kFamily != Family::dense && !kFused;

  // The consumers that work on one tile, and its weight rows.
  static constexpr int kSharers = kTakeTurns ? 1 : kConsumers;
  static constexpr int kConsumerRows = kBlocks * kBlockRows;
  static constexpr int kRows = kSharers * kConsumerRows;

  // A stage holds the weights, then kSlabs slabs of a line for each token.
  static constexpr int kInputBytes = kFamily == Family::fp8 || kFused ? 1 : 2;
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
  // The fused tactics load those of kScaleRun stages at once, with one for each 64 weight rows.
  static constexpr int kRunScales = (kTokens + kRows / kBlockRows) * kScaleRun;
  static constexpr int kStageScales = kFused       ? 2 * kRunScales
                                      : kQuantized ? kScaleBlocks * kScalesPerBlock
                                                   : 1;

  // Room for 16 tokens of fp32 sums or 32 of rounded ones, with their padding.
  static constexpr int kStagingBytes = 32 * (2 * kConsumerRows + kChunkBytes);
  static constexpr int kOwnStagingBytes = kFused ? kTokens * sizeof(unsigned) : kBulk ? 16 : kStagingBytes;
  static constexpr int kFittingStages =
      (kSharedLimit - 1024 - kConsumers * kStagingBytes - sizeof(BlockSort<kOwnSortSlots>)) /
      (kStageBytes + kStageScales * sizeof(float));
  // Expanding 4 bits is barely faster than memory, so work that waits in a longer ring only delays the end.
  static constexpr int kStages = kBulk                                   ? 4
                                 : Operands::kBits == 4 && kTokens == 32 ? std::min(kFittingStages, 6)
                                                                         : kFittingStages;

  static __device__ bool keeps_stages(int gemm) { return kBulk && (!kFused || gemm == 1); }
  static __device__ int kept_slot(int next_slot, int consumer) {
    return static_cast<unsigned>(next_slot + kStages - kKeptStages + consumer) % kStages;
  }

  // Stages past the depth hold zeros.
  static __device__ int stages_of(const Gemm& gemm) {
    const int stages = ceil_div(gemm.depth, kStageDepth);
    return kBulk ? max(stages, kKeptStages) : stages;
  }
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
  alignas(16) unsigned char staging[kConsumers][Tile::kOwnStagingBytes];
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
  // The first block of a pair claims the tickets of both.
  Barrier ticket_sent[kQueueLength];
  unsigned tickets[kQueueLength];
  // Where a copy goes that is made only to fill L1.
  unsigned unread;

  static constexpr int kWarps = kWarpgroupThreads / kWarpSize;

  __device__ void init_barriers() {
    const int index = threadIdx.x;
    if (index < Tile::kStages) {
      stage_full[index].init(1 + kTokenLoaders);
      stage_empty[index].init(Tile::kCluster * Tile::kSharers * kWarps);
    }
    if (index < kQueueLength) {
      announced[index].init(1);
      stored[index].init(kConsumers * kWarps);
      retired[index].init(1);
      if constexpr (Tile::kPaired) ticket_sent[index].init(1);
    }
    if (index < kConsumers) turn[index].init(kWarps);
    publish_to_tma();
  }

  [[nodiscard]] __device__ std::uint32_t weights_address(int stage) const {
    return shared_address(stages) + stage * Tile::kStageBytes;
  }
  [[nodiscard]] __device__ std::uint32_t tokens_address(int stage) const {
    return weights_address(stage) + Tile::kTokensOffset;
  }

  // Where the scales of a run lie, given its first stage. That place is next used two laps later.
  [[nodiscard]] __device__ float* scale_run(const RingCursor<Tile::kStages>& stage) {
    return scales[stage.slot] + stage.parity * Tile::kRunScales;
  }

  __device__ void release_for_consumers(int slot) {
    if constexpr (Tile::kPaired) {
      arrive_in(0, stage_empty[slot], kConsumers * kWarps);
      arrive_in(1, stage_empty[slot], kConsumers * kWarps);
    } else {
      stage_empty[slot].arrive(kConsumers * kWarps);
    }
  }

  // Calls visit(work, its place in the queue) for each piece that the block claims.
  template <typename Visit>
  __device__ __forceinline__ void for_each_work(Visit visit) {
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
  // It must not release its last kKeptStages stages.
  bool keeps_stages;

  // Where its weight rows start within a stage's.
  [[nodiscard]] __device__ int first_row() const {
    return Tile::kTakeTurns ? 0 : consumer * Tile::kConsumerRows;
  }
  [[nodiscard]] static __device__ int warp_row(int block) {
    return block * kBlockRows + threadIdx.x % kWarpgroupThreads / kWarpSize * 16;
  }
  __device__ void wait_for_stage() const { shared.stage_full[stage.slot].wait(stage.parity); }
  __device__ void release(int slot) const {
    if constexpr (Tile::kPaired) {
      arrive_in_both(shared.stage_empty[slot]);
    } else {
      shared.stage_empty[slot].arrive_once_per_warp();
    }
  }
  // After the main loop, and a sync of both consumers.
  [[nodiscard]] __device__ std::uint32_t panel_address(int panel) const {
    return shared.weights_address(Tile::kept_slot(stage.slot, consumer)) + panel * Tile::kSlabBytes;
  }
  // In a bulk tactic it follows GEMM 1's panel.
  [[nodiscard]] __device__ unsigned char* staging() const {
    if constexpr (Tile::kBulk) return shared.stages[Tile::kept_slot(stage.slot, consumer)] + Tile::kSlabBytes;
    return shared.staging[consumer];
  }
  // Once it has waited for its last stage.
  __device__ void end_turn() const {
    if constexpr (Tile::kTakeTurns) shared.turn[consumer ^ 1].arrive_once_per_warp();
  }
};

template <typename Tile, int kWidth = Tile::kTokens>
using Sums = float[Tile::kBlocks][kWidth / 2];

}  // namespace moekit::cuda::sm90
