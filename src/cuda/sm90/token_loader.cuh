#pragma once

#include "cuda/sm90/schedule.cuh"

namespace moekit::cuda::sm90 {

// One thread's part in copying the scales that go with each stage.
template <typename Tile>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Gemm& gemm, const TileRows& rows, int weight_tile, int thread) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int index = pass * kTokenLoaders + thread;
      const bool copies = Tile::kQuantized && gemm.input_scales != nullptr && index < rows.tile.rows;
      first_scales_[pass] =
          copies ? static_cast<unsigned>(rows.input_row(gemm, index)) * gemm.input_scales_per_row : kNone;
    }
    if (Tile::kFamily != Family::fp8 || thread >= Tile::kRows / 16 || !gemm.scales_whole_blocks()) return;
    constexpr int kHalfRows = Tile::kConsumerRows / 2;
    const int half = thread * 16 / kHalfRows;
    const int row = gemm.first_row_of_half(weight_tile * Tile::kSharers + half / 2, half % 2, kHalfRows) +
                    thread * 16 % kHalfRows;
    const Matrices& matrices = gemm.matrices_of_half(half % 2);
    const ScaleGrid& grid = matrices.grid;
    weight_scales_ =
        static_cast<const float*>(matrices.scales.data) +
        matrices.scales.index(rows.tile.expert, (min(row, gemm.width - 1) + grid.row_offset) / grid.rows,
                              grid.column_offset / grid.columns);
    if (grid.columns == kInputBlock && grid.column_offset % kInputBlock == 0)
      weight_step_ = matrices.scales.column_stride;
  }

  __device__ void load(const Gemm& gemm, int step, float* scales, int thread) const {
    // For FP8 products, the four of each 16 tokens that one thread scales lie together.
    const int place =
        Tile::kFamily == Family::fp8 ? (thread & ~14) | (thread & 6) << 1 | (thread & 8) >> 2 : thread;
#pragma unroll
    for (int i = 0; i < Tile::kScaleBlocks; ++i) {
      // Only a stage of several blocks can reach past the last one.
      unsigned block = static_cast<unsigned>(step) * Tile::kStageDepth / kInputBlock + i;
      if (i > 0) block = min(block, static_cast<unsigned>(gemm.depth - 1) / kInputBlock);
      const unsigned token_block = gemm.input_scales_per_row > 1 ? block : 0;
      float* const destination = scales + i * Tile::kScalesPerBlock;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (first_scales_[pass] == kNone) continue;
        copy_word(shared_address(destination + pass * kTokenLoaders + place),
                  gemm.input_scales + (first_scales_[pass] + token_block));
      }
      if (Tile::kFamily != Family::fp8 || weight_scales_ == nullptr) continue;
      copy_word(shared_address(destination + Tile::kTokens + thread), weight_scales_ + block * weight_step_);
    }
  }

 private:
  static constexpr int kPasses = ceil_div(Tile::kTokens, kTokenLoaders);
  static constexpr unsigned kNone = ~0U;

  // The executor's limit on a chunk keeps these under 2^32.
  unsigned first_scales_[kPasses];
  const float* weight_scales_ = nullptr;
  unsigned weight_step_ = 0;
};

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
  InputWatcher watcher;

  shared.for_each_work([&](const Work& work, const auto&) {
    if (Tile::kQuantized && work.is_pass) return;
    const Gemm& gemm = arguments.gemms[work.gemm];
    const TileRows rows{arguments.slots, tiles.slots, work.tokens};
    const ScaleLoader<Tile> scales(gemm, rows, work.part, thread);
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

    const auto row_bytes = static_cast<std::uint32_t>(gemm.input_stride * Tile::kInputBytes);
    const auto* source = static_cast<const unsigned char*>(gemm.input) + chunk * kChunkBytes;
    int bytes_left = gemm.depth * Tile::kInputBytes - chunk * kChunkBytes;
    const int steps = Tile::stages_of(gemm);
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
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass > 0 && pass % kPassesTogether == 0 && pass * kLinesPerPass >= work.tokens.rows) break;
          copy_chunk(destination + pass * kLinesPerPass * kLineBytes,
                     row_address(source, input_rows[pass], row_bytes), bytes_left > 0);
        }
      }
      if (Tile::kQuantized && gemm.input_scales != nullptr)
        scales.load(gemm, step, shared.scales[stage.slot], thread);
      shared.stage_full[stage.slot].arrive_after_copies();
    }
  });
}

}  // namespace moekit::cuda::sm90
