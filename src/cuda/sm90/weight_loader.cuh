#pragma once

#include "cuda/sm90/extension_loader.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/weight_source.cuh"

namespace moekit::cuda::sm90 {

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

// Memory is up to 4% faster if asked for two adjacent lines of a row at once. So where a stage has one line
// and memory limits the piece, two stages are loaded together. That shortens the ring, which pairs of blocks
// cannot afford, so they ask L2 for the second line.
template <typename Tile, typename TakeStage>
__device__ void load_piece(const KernelArguments& arguments, const Work& work, int steps,
                           TakeStage take_stage) {
  constexpr bool kTakesTwoLines = Tile::kStageDepth * Tile::kBits == 8 * kLineBytes && Tile::kBits > 4 &&
                                  !Tile::kTransposed && Tile::kStages >= 4;
  constexpr int kMostRows = Tile::kBulk ? 64 : 96;
  const bool read_once = work.tokens.rows == work.tokens.expert_rows;
  const bool memory_limits = read_once && (Tile::kPaired ? arguments.thin : work.tokens.rows <= kMostRows);
  const std::uint64_t policy = read_once ? evict_first_policy() : evict_normal_policy();
  WeightSource<Tile> source(arguments, work);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const EmptyStage stage = take_stage(step);
    const int own_step = step - extension_steps<Tile>(arguments);
    if constexpr (Tile::kFamily == Family::dense)
      source.read_from(own_step < 0 ? arguments.extension.maps : arguments.maps[work.gemm]);
    if constexpr (kTakesTwoLines) {
      if (memory_limits && own_step >= 0 && own_step % 2 == 0 && step + 1 < steps) {
        if constexpr (Tile::kPaired) {
          source.load_and_prefetch_next(own_step, stage, policy);
        } else {
          source.load_with_next(own_step, stage, take_stage(++step), policy);
        }
        continue;
      }
    }
    source.load(own_step < 0 ? step : own_step, stage, policy);
  }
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

    const int steps = Tile::stages_of(arguments.gemms[work.gemm]);
    load_piece<Tile>(arguments, work, steps, [&](int step) {
      shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
      if (step == max(steps - kClaimAheadStages, 0)) ticket = schedule.claim();
      const EmptyStage empty{shared.weights_address(stage.slot), shared.stage_full[stage.slot]};
      stage.advance();
      return empty;
    });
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
