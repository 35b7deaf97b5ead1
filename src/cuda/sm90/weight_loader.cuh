#pragma once

#include "cuda/packed_layout.h"
#include "cuda/sm90/extension_loader.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/tma.cuh"

namespace moekit::cuda::sm90 {

// 16- and 8-bit weights: a TMA box for each line of each half tile.
template <typename Tile>
class BoxSource {
 public:
  __device__ BoxSource(const KernelArguments& arguments, const Work& work)
      : maps_(arguments.maps[work.gemm].data()), expert_(work.tokens.expert) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      first_rows_[half] = arguments.gemms[work.gemm].first_row_of_half(
          work.part * Tile::kSharers + first_consumer() + half / 2, half % 2, kHalfRows);
    }
  }

  __device__ void load(int step, std::uint32_t destination, Barrier& full, std::uint64_t policy) const {
    full.arrive_expecting(Tile::kWeightBytes);
#pragma unroll
    for (int box = 0; box < kHalves * kLines; ++box) {
      const int half = box / kLines;
      const int line = box % kLines;
      const int3 corner = corner_of(step, box);
      const int row = line * Tile::kRows + first_consumer() * Tile::kConsumerRows + half * kHalfRows;
      if constexpr (Tile::kPaired) {
        load_box_for_both(destination + row * kLineBytes, maps_[half % 2], corner, full, policy);
      } else {
        load_box(destination + row * kLineBytes, maps_[half % 2], corner, full, policy);
      }
    }
  }

  __device__ void read_from(const std::array<CUtensorMap, 2>& maps) { maps_ = maps.data(); }

  __device__ void prefetch(int step) const {
#pragma unroll
    for (int box = 0; box < kHalves * kLines; ++box)
      prefetch_box(maps_[box / kLines % 2], corner_of(step, box));
  }

 private:
  [[nodiscard]] __device__ int3 corner_of(int step, int box) const {
    const int row = first_rows_[box / kLines];
    const int input = step * Tile::kStageDepth + box % kLines * kLineDepth;
    return Tile::kTransposed ? int3{row, input, expert_} : int3{input, row, expert_};
  }

  static constexpr int kHalfRows = Tile::kConsumerRows / 2;
  static constexpr int kHalves = 2 * Tile::kSharers / Tile::kCluster;
  static constexpr int kLineDepth = kLineBytes * 8 / Tile::kBits;
  static constexpr int kLines = Tile::kStageDepth / kLineDepth;

  // Each block of a pair loads one consumer's weights.
  static __device__ int first_consumer() { return Tile::kPaired ? cluster_rank() : 0; }

  const CUtensorMap* maps_;
  int expert_;
  int first_rows_[kHalves];
};

// 4-bit weights: one plain copy for the records of each 32 rows.
template <typename Tile>
class RecordSource {
 public:
  __device__ RecordSource(const KernelArguments& arguments, const Work& work) {
    const Gemm& gemm = arguments.gemms[work.gemm];
    row_bytes_ = ceil_div(gemm.depth, kRecordDepth) * Tile::kRecordBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrices& matrices = gemm.matrices_of_half(half);
      matrices_[half] =
          static_cast<const unsigned char*>(matrices.weight) + work.tokens.expert * matrices.expert_stride;
    }
    // Rows past the edge, which are never stored, repeat the last ones.
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int half = run / Tile::kBlocks;
      const int first_row =
          gemm.first_row_of_half(work.part * Tile::kSharers + half / 2, half % 2, Tile::kConsumerRows / 2);
      record_rows_[run] = min(first_row / kRecordRows + run % Tile::kBlocks, (gemm.width - 1) / kRecordRows);
    }
  }

  __device__ void load(int step, std::uint32_t destination, Barrier& full, std::uint64_t policy) const {
    full.arrive_expecting(kRuns * bytes_of(step));
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      load_bytes(destination + run * kRunBytes, address_of(step, run), bytes_of(step), full, policy);
  }

  __device__ void prefetch(int step) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) prefetch_bytes(address_of(step, run), bytes_of(step));
  }

 private:
  [[nodiscard]] __device__ int bytes_of(int step) const {
    return min(kRunBytes, static_cast<int>(row_bytes_) - step * kRunBytes);
  }
  [[nodiscard]] __device__ const void* address_of(int step, int run) const {
    return row_address(matrices_[run / Tile::kBlocks % 2] + step * kRunBytes, record_rows_[run], row_bytes_);
  }

  static constexpr int kRunBytes = Tile::kSlabs * Tile::kRecordBytes;
  static constexpr int kRuns = Tile::kRows / kRecordRows;

  const unsigned char* matrices_[2];
  std::uint32_t record_rows_[kRuns];
  std::uint32_t row_bytes_;
};

template <typename Tile>
using WeightSource = std::conditional_t<Tile::kBits == 4, RecordSource<Tile>, BoxSource<Tile>>;

// The blocks share their ring, so the first is never a lap of the queue ahead.
template <typename Tile>
__device__ unsigned share_ticket(SharedState<Tile>& shared, const RingCursor<kQueueLength>& place,
                                 unsigned ticket) {
  Barrier& sent = shared.ticket_sent[place.slot];
  if (cluster_rank() == 0) {
    send_word(1, shared.tickets[place.slot], ticket, sent);
    return ticket;
  }
  sent.arrive_expecting(sizeof(ticket));
  sent.wait(place.parity);
  return shared.tickets[place.slot];
}

// One thread claims work, announces it, and streams its weights. It never waits for a GEMM's input, so
// weights keep flowing while that is being made.
template <typename Tile>
__device__ void load_weights(const KernelArguments& arguments, const TokenTiles& tiles,
                             SharedState<Tile>& shared) {
  // Claiming this late keeps the blocks level, and still hides the claim's latency.
  constexpr int kClaimAheadStages = 3;
  const Schedule<Tile> schedule(arguments, tiles);
  RingCursor<Tile::kStages> stage;
  unsigned ticket = schedule.claim();
  for (RingCursor<kQueueLength> place;; place.advance()) {
    if constexpr (Tile::kPaired) ticket = share_ticket(shared, place, ticket);
    const Work work = schedule[ticket];
    shared.retired[place.slot].wait(place.parity ^ 1);
    shared.queue[place.slot] = work;
    shared.announced[place.slot].arrive();
    if (work.gemm == Work::kNone) return;
    if (Tile::kQuantized && work.is_pass) {
      // A pass fills no stage, so nothing else would stop one block from claiming all of a short one.
      if (schedule.pass_pieces(work.gemm) <= gridDim.x) shared.stored[place.slot].wait(place.parity);
      ticket = schedule.claim();
      continue;
    }

    WeightSource<Tile> source(arguments, work);
    const std::uint64_t policy =
        work.tokens.rows == work.tokens.expert_rows ? evict_first_policy() : evict_normal_policy();
    const int steps = Tile::stages_of(arguments.gemms[work.gemm]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage.advance()) {
      shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
      if (step == max(steps - kClaimAheadStages, 0)) ticket = schedule.claim();
      const int own_step = step - extension_steps<Tile>(arguments);
      if constexpr (Tile::kFamily == Family::dense)
        source.read_from(own_step < 0 ? arguments.extension.maps : arguments.maps[work.gemm]);
      source.load(own_step < 0 ? step : own_step, shared.weights_address(stage.slot),
                  shared.stage_full[stage.slot], policy);
    }
  }
}

// Asks L2 for some stages from the start of a piece of GEMM 1.
template <typename Tile>
__device__ void prefetch_piece(const KernelArguments& arguments, int expert, int part, int bytes,
                               int first_step = 0, int step_stride = 1) {
  const WeightSource<Tile> source(arguments, {.tokens = {.expert = expert}, .part = part});
  const int steps = min(bytes / Tile::kWeightBytes, Tile::stages_of(arguments.gemms[0]));
#pragma unroll 1
  for (int step = first_step; step < steps; step += step_stride) source.prefetch(step);
}

// Keeps memory busy while the sort runs, guessing that each expert has one tile.
template <typename Tile>
__device__ void prefetch_by_expert(const KernelArguments& arguments) {
  // About what memory delivers during a sort, if every block asks for it.
  constexpr int kBytes = 256 * 1024;
  const int experts = arguments.gemms[0].experts;
  const unsigned ticket = blockIdx.x / Tile::kCluster;
  if (ticket >= experts * arguments.weight_tiles[0]) return;
  const TilePair pair = nth_tile_pair(ticket, experts, arguments.weight_tiles[0], arguments.band);
  prefetch_piece<Tile>(arguments, pair.token_tile, pair.weight_tile, kBytes);
}

// The same while the block sorts for itself, guessing that each slot is a tile. Several warps share it.
template <typename Tile>
__device__ void prefetch_by_slot(const KernelArguments& arguments, int warp, int warps) {
  constexpr int kBytes = 160 * 1024;
  const unsigned parts = arguments.weight_tiles[0];
  if (blockIdx.x >= arguments.slots.count * parts) return;
  const int expert = arguments.slots.expert_of(blockIdx.x / parts);
  if (expert >= 0) prefetch_piece<Tile>(arguments, expert, blockIdx.x % parts, kBytes, warp, warps);
}

}  // namespace moekit::cuda::sm90
