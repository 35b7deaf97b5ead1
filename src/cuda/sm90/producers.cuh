#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tma.cuh"

// The roles of the warpgroup that does no arithmetic.
namespace moekit::cuda::sm90 {

// One thread claims work, announces it, and streams its weights. It never waits for GEMM 1's results, so
// GEMM 2's weights keep flowing across the boundary.
template <typename Tile, bool kTransposed>
__device__ void load_weights(const KernelArguments& arguments, const TokenTiles& tiles,
                             SharedState<Tile>& shared) {
  constexpr int kHalfRows = Tile::kConsumerRows / 2;
  // Claiming this late keeps the blocks level, and still hides the claim's latency.
  constexpr int kClaimAheadStages = 3;
  // Tickets cover GEMM 1, then GEMM 2, so whatever a block waits for is in the hands of a running block.
  const unsigned token_tiles = *tiles.count;
  const unsigned first_pieces = token_tiles * arguments.weight_tiles[0];
  const unsigned pieces = first_pieces + token_tiles * arguments.weight_tiles[1];
  // Each block ends on one ticket past the last piece.
  const auto claim = [&] { return count_around(arguments.next_ticket, pieces + gridDim.x); };

  RingCursor<Tile::kStages> stage;
  unsigned number = claim();
  for (RingCursor<kQueueLength> place;; place.advance()) {
    Work work{.gemm = Work::kNone};
    if (number < pieces) {
      const int gemm = number < first_pieces ? 0 : 1;
      const TilePair pair = nth_tile_pair(number - gemm * first_pieces, token_tiles,
                                          arguments.weight_tiles[gemm], arguments.band);
      work = {tiles.tiles[pair.token_tile], gemm, pair.token_tile, pair.weight_tile};
    }
    shared.retired[place.slot].wait(place.parity ^ 1);
    shared.queue[place.slot] = work;
    shared.announced[place.slot].arrive();
    if (work.gemm == Work::kNone) return;

    const Gemm& gemm = arguments.gemms[work.gemm];
    const auto& maps = arguments.maps[work.gemm];
    const std::uint64_t policy =
        work.tokens.rows == work.tokens.expert_rows ? evict_first_policy() : evict_normal_policy();
    int first_rows[2 * Tile::kSharers];
#pragma unroll
    for (int half = 0; half < 2 * Tile::kSharers; ++half) {
      first_rows[half] =
          gemm.first_row_of_half(work.weight_tile * Tile::kSharers + half / 2, half % 2, kHalfRows);
    }
    const int steps = Tile::stages_of(gemm);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage.advance()) {
      shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
      if (step == max(steps - kClaimAheadStages, 0)) number = claim();
      Barrier& full = shared.stage_full[stage.slot];
      full.arrive_expecting(Tile::kSlabs * Tile::kWeightBytes);
#pragma unroll
      for (int box = 0; box < 2 * Tile::kSharers * Tile::kSlabs; ++box) {
        const int half = box / Tile::kSlabs;
        const int slab = box % Tile::kSlabs;
        const int input = step * Tile::kStageDepth + slab * Tile::kSlabDepth;
        const int3 corner = kTransposed ? int3{first_rows[half], input, work.tokens.expert}
                                        : int3{input, first_rows[half], work.tokens.expert};
        load_box(shared.slab_address(stage.slot, slab) + half * kHalfRows * kLineBytes, maps[half % 2],
                 corner, full, policy);
      }
    }
  }
}

// Tells a warp when GEMM 1 has finished a token tile. Each look covers 32 tiles, so few are needed.
class ProgressWatcher {
 public:
  __device__ void wait_for(const KernelArguments& arguments, int token_tile, int token_tiles) {
    while (token_tile < first_ || token_tile - first_ >= kWarpSize ||
           (finished_ >> (token_tile - first_) & 1) == 0) {
      first_ = token_tile;
      const int own = first_ + threadIdx.x % kWarpSize;
      finished_ = __ballot_sync(kWholeWarp, own < token_tiles && read_acquiring(arguments.progress + own) >=
                                                                     arguments.weight_tiles[0]);
    }
    __syncwarp();
  }

 private:
  int first_ = 0;
  unsigned finished_ = 0;
};

// Opaque, or the compiler would keep a 64-bit offset for every row and run out of registers.
__device__ inline const void* row_address(const void* first_row, std::uint32_t row, std::uint32_t row_bytes) {
  const void* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(first_row));
  return address;
}

// Two warps copy the tokens' rows into each stage. TMA cannot gather, so they use cp.async.
template <typename Tile>
__device__ void load_tokens(const KernelArguments& arguments, const TokenTiles& tiles,
                            SharedState<Tile>& shared, int thread) {
  constexpr int kElementBytes = kLineBytes / Tile::kSlabDepth;
  constexpr int kLinesPerPass = kTokenLoaders / kLineChunks;
  constexpr int kPasses = Tile::kTokens / kLinesPerPass;
  const int line = thread / kLineChunks;
  const int chunk = thread % kLineChunks;
  const int token_tiles = *tiles.count;
  RingCursor<Tile::kStages> stage;
  ProgressWatcher watcher;

  shared.for_each_work([&](const Work& work, const auto&) {
    const Gemm& gemm = arguments.gemms[work.gemm];
    const TileRows rows{arguments.slots, tiles.slots, work.tokens};
    const int own_rows = work.tokens.rows - line;
    std::uint32_t input_rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      input_rows[pass] = work.tokens.first_row + pass * kLinesPerPass + line;
    if (gemm.gathers) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kLinesPerPass < own_rows) input_rows[pass] = rows.slot(pass * kLinesPerPass + line);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        input_rows[pass] = arguments.slots.token_of(input_rows[pass]);
    } else if (arguments.progress != nullptr) {
      watcher.wait_for(arguments, work.token_tile, token_tiles);
    }

    const auto row_bytes = static_cast<std::uint32_t>(gemm.input_stride * kElementBytes);
    const auto* source = static_cast<const unsigned char*>(gemm.input) + chunk * kChunkBytes;
    int bytes_left = gemm.depth * kElementBytes - chunk * kChunkBytes;
#pragma unroll 1
    for (int step = Tile::stages_of(gemm); step > 0; --step, stage.advance()) {
      shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab, source += kLineBytes, bytes_left -= kLineBytes) {
        const std::uint32_t destination =
            shared.slab_address(stage.slot, slab) + Tile::kWeightBytes + swizzled(line, chunk);
        // Lines past the tile's last token keep old values, which reach only sums that are never stored.
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass * kLinesPerPass >= own_rows) continue;
          copy_chunk(destination + pass * kLinesPerPass * kLineBytes,
                     row_address(source, input_rows[pass], row_bytes), bytes_left > 0);
        }
      }
      shared.stage_full[stage.slot].arrive_after_copies();
    }
  });
}

// One thread reports finished work to the other blocks, so that no consumer waits for a memory fence.
// GEMM 2's pieces count too: the last one returns the tile's counter to zero.
template <typename Tile>
__device__ void report_progress(const KernelArguments& arguments, SharedState<Tile>& shared) {
  shared.for_each_work([&](const Work& work, const RingCursor<kQueueLength>& place) {
    shared.stored[place.slot].wait(place.parity);
    if (arguments.progress != nullptr) {
      if (work.gemm == 0) release_writes();
      count_around(arguments.progress + work.token_tile,
                   arguments.weight_tiles[0] + arguments.weight_tiles[1]);
    }
    shared.retired[place.slot].arrive();
  });
}

}  // namespace moekit::cuda::sm90
