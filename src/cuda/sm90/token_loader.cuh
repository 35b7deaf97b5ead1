#pragma once

#include "cuda/sm90/extension_loader.cuh"
#include "cuda/sm90/scale_loader.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/tma.cuh"

namespace moekit::cuda::sm90 {

// Two warps copy the tokens' rows into each stage. TMA cannot gather, so they use cp.async.
template <typename Tile>
__device__ void load_tokens(const KernelArguments& arguments, const TokenTiles& tiles,
                            SharedState<Tile>& shared, int thread) {
  constexpr int kLinesPerPass = kTokenLoaders / kLineChunks;
  constexpr int kPasses = Tile::kTokens / kLinesPerPass;
  // A test before each copy would make this warp slower than the tensor cores.
  constexpr int kPassesTogether = kPasses <= 4 ? 1 : 4;
  const int line = thread / kLineChunks;
  const int chunk = thread % kLineChunks;
  const int token_tiles = *tiles.count;
  RingCursor<Tile::kStages> stage;
  InputWatcher<Tile> watcher;

  shared.for_each_work([&](const Work& work, const auto&) {
    if (Tile::kQuantized && work.is_pass) return;
    load_extension_rows(arguments, work.tokens, shared, stage, thread);
    const Gemm& gemm = arguments.gemms[work.gemm];
    const TileRows rows{arguments.slots, tiles.slots, work.tokens};
    const std::conditional_t<Tile::kFused, ScaleRunLoader<Tile>, ScaleLoader<Tile>> scales(gemm, rows,
                                                                                           work.part, thread);
    const int steps = Tile::stages_of(gemm) - extension_steps<Tile>(arguments);
    if constexpr (expands(Tile::kFamily)) Tile::prefetch_scales(gemm, work, shared, thread / kWarpSize);
    if (Tile::kBulk && gemm.input_row == InputRow::sorted) {
      watcher.wait_for(arguments, work, token_tiles);
      publish_global_to_tma();
#pragma unroll 1
      for (int step = 0; step < steps; ++step, stage.advance()) {
        Barrier& full = shared.stage_full[stage.slot];
        shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
        if (thread < kWarpSize && is_elected()) {
          full.expect(Tile::kSlabBytes);
          load_box(shared.tokens_address(stage.slot), arguments.token_maps[work.gemm],
                   corner_in_tile(work.tokens, step * Tile::kStageDepth, 0), full, evict_normal_policy());
        }
        scales.load(gemm, step, shared, stage, thread);
        full.arrive_after_copies();
      }
      return;
    }
    const int first_row = work.tokens.first_row + min(line, work.tokens.rows - 1);
    const int* const own_slots = tiles.slots + first_row;
    const bool looks_up = gemm.input_row != InputRow::sorted;
    // In separate loops, so that all the look-ups are in flight at once.
    std::uint32_t input_rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      input_rows[pass] = first_row + pass * kLinesPerPass;
      if (looks_up && (pass == 0 || pass * kLinesPerPass < work.tokens.rows - line))
        input_rows[pass] = own_slots[pass * kLinesPerPass];
    }
#pragma unroll
    for (int pass = 1; pass < kPasses; ++pass) {
      if (pass * kLinesPerPass >= work.tokens.rows - line) input_rows[pass] = input_rows[0];
    }
    if (gemm.input_row == InputRow::token) {
#pragma unroll
      for (std::uint32_t& row : input_rows) row = arguments.slots.token_of(row);
    }
    watcher.wait_for(arguments, work, token_tiles);

    // From here on they count chunks, which the back end has checked to fit.
#pragma unroll
    for (std::uint32_t& row : input_rows)
      row *= static_cast<std::uint32_t>(gemm.input_stride * Tile::kInputBytes / kChunkBytes);
    const auto* source = static_cast<const unsigned char*>(gemm.input) + chunk * kChunkBytes;
    const int depth = gemm.depth - extension_steps<Tile>(arguments) * Tile::kStageDepth;
    int bytes_left = depth * Tile::kInputBytes - chunk * kChunkBytes;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage.advance()) {
      shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab, source += kLineBytes, bytes_left -= kLineBytes) {
        const std::uint32_t destination =
            shared.tokens_address(stage.slot) + slab * Tile::kSlabBytes + swizzled(line, chunk);
        // Lines past the tile's last token get a copy of another, or keep old values. Their sums are never
        // stored.
#pragma unroll
        for (int first = 0; first < kPasses; first += kPassesTogether) {
          if (first > 0 && first * kLinesPerPass >= work.tokens.rows) break;
          const void* sources[kPassesTogether];
#pragma unroll
          for (int i = 0; i < kPassesTogether && first + i < kPasses; ++i)
            sources[i] = row_address(source, input_rows[first + i], kChunkBytes);
          // Or ptxas gives all addresses the same registers, and each then waits for the copy before it.
          if (kPassesTogether > 1) __syncwarp();
#pragma unroll
          for (int i = 0; i < kPassesTogether && first + i < kPasses; ++i)
            copy_chunk(destination + (first + i) * kLinesPerPass * kLineBytes, sources[i], bytes_left > 0);
        }
      }
      scales.load(gemm, step, shared, stage, thread);
      shared.stage_full[stage.slot].arrive_after_copies();
    }
  });
}

}  // namespace moekit::cuda::sm90
