#pragma once

#include "cuda/sm90/exponent_scales.cuh"
#include "cuda/sm90/group_scales.cuh"

namespace moekit::cuda::sm90 {

// A codec expands the weights into registers, 32 inputs at a time, while wgmma multiplies the 32 before.
// Unless kTakesBlocks, the format has no inputs with a scale for each block.
template <typename Codec, bool kTakesBlocks = true>
struct ExpandingMath {
  using Type = typename Codec::Type;
  static constexpr Family kFamily = Codec::kBits == 4 ? Family::expanded_nibbles : Family::expanded_bytes;
  static constexpr int kBits = Codec::kBits;
  static constexpr int kRecordBytes = Codec::kRecordBytes;
  static constexpr bool kTransposed = false;

  // For the warp that gathers tokens for this half of a tile, well ahead of the consumers.
  template <typename Tile>
  static __device__ void prefetch_scales(const Gemm& gemm, const Work& work, SharedState<Tile>& shared,
                                         int half) {
    if constexpr (Codec::kScaling == Scaling::groups || Codec::kScaling == Scaling::exponents)
      prefetch_row_scales(gemm, work, shared, half);
  }

  // What all widths share, so that it is compiled once.
  template <typename Tile>
  static __device__ __forceinline__ RowScales<Codec, Tile> start(const Piece<Tile>& piece) {
    RowScales<Codec, Tile> scales(piece);
    scales.start();
    return scales;
  }

  template <int kWidth, typename Tile>
  static __device__ __forceinline__ void multiply(const Piece<Tile>& piece, Sums<Tile, kWidth>& sums,
                                                  RowScales<Codec, Tile> scales) {
    static_assert(!Tile::kTakeTurns, "one warpgroup cannot expand weights as fast as they arrive");
    constexpr bool kRescales =
        Codec::kScaling == Scaling::groups || Codec::kScaling == Scaling::inline_blocks;
    const Gemm& gemm = piece.gemm;
    static_assert(Tile::kTokens > kMostTokensInBlocks || Tile::kSlabs % 2 == 0);
    const bool token_blocks = __any_sync(kWholeWarp, gemm.input_scales_per_row > 1);
    const unsigned slabs = ceil_div(gemm.depth, kRecordDepth);
    pin(sums);

    Codec codecs[Tile::kBlocks];
    Fragment fragments[2][Tile::kBlocks][2];
    const auto read_slab = [&](int in_stage) {
      const WeightTile<Tile::kRows, Tile::kSlabs> weights{piece.shared.stages[piece.stage.slot]};
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; ++block) {
        codecs[block].read(weights, piece.first_row() + piece.warp_row(block), in_stage);
      }
    };
    const auto expand = [&](int unit) {
#pragma unroll
      for (int i = 0; i < 2 * Tile::kBlocks; ++i)
        scales.expand(codecs[i / 2], i / 2, 2 * unit + i % 2, fragments[unit][i / 2][i % 2]);
      pin(fragments[unit]);
    };
    const auto token_scales = [&](int slot, unsigned slab) {
      return piece.shared.scales[slot] + slab % Tile::kSlabs / 2 * Tile::kScalesPerBlock;
    };
    piece.wait_for_stage();
    read_slab(0);
    scales.enter(codecs, 0, 0);
    expand(0);

    const auto start_unit = [&](int slot, unsigned in_stage, int unit) {
      const TileDescriptor tokens(piece.shared.tokens_address(slot));
      begin_products();
#pragma unroll
      for (int i = 0; i < 2 * Tile::kBlocks; ++i) {
        const int step = i / Tile::kBlocks;
        start_product<Type>(sums[i % Tile::kBlocks], fragments[unit][i % Tile::kBlocks][step],
                            tokens.at(in_stage * Tile::kSlabBytes + (2 * unit + step) * kStepBytes), true);
      }
      commit_products();
    };
    const auto end_unit = [&](bool rescales) {
      wait_for_products<0>();
      pin(sums);
      if constexpr (kRescales) {
        if (!rescales) return;
        scales.rescale(sums);
        pin(sums);
      }
    };
    // No product may be in flight where a loop repeats, or ptxas reserves its registers for good. And it
    // moves a wait ahead of the expansion that should hide it, unless a branch lies between them.
    const auto end_slab = [&](int slot, unsigned slab, unsigned in_stage, bool last) {
      start_unit(slot, in_stage, 1);
      scales.leave(slab);
      wait_for_products<1>();
      bool rescales = false;
      if (!last) {
        rescales = scales.enter(codecs, slab + 1, 0);
        expand(0);
      }
      end_unit(rescales);
    };
    const auto multiply_slab = [&](unsigned slab) __attribute__((always_inline)) {
      const int slot = piece.stage.slot;
      const unsigned in_stage = slab % Tile::kSlabs;
      const bool last = slab == slabs - 1;
      const bool ends_stage = last || in_stage == Tile::kSlabs - 1;
      start_unit(slot, in_stage, 0);
      const bool rescales = scales.enter(codecs, slab, 1);
      expand(1);
      if (ends_stage) piece.stage.advance();
      if (!last) {
        if (ends_stage) piece.wait_for_stage();
        read_slab((in_stage + 1) % Tile::kSlabs);
      }
      if (kRescales && rescales) end_unit(true);
      end_slab(slot, slab, in_stage, last);

      if constexpr (kTakesBlocks && Tile::kTokens <= kMostTokensInBlocks) {
        if (token_blocks && (last || in_stage % 2 == 1)) {
          rescale_tokens(sums, token_scales(slot, in_stage), token_scales(piece.stage.slot, in_stage + 1),
                         last);
          pin(sums);
        }
      }
      if (ends_stage && !last) piece.release(slot);
    };
    // Two slabs within which no sum is rescaled.
    const auto multiply_stage = [&](unsigned slab) __attribute__((always_inline)) {
      const int slot = piece.stage.slot;
      const bool last = slab + 2 == slabs;
      start_unit(slot, 0, 0);
      expand(1);
      read_slab(1);
      start_unit(slot, 0, 1);
      scales.pass(slab + 1);
      wait_for_products<1>();
      expand(0);
      start_unit(slot, 1, 0);
      wait_for_products<1>();
      expand(1);
      piece.stage.advance();
      if (!last) {
        piece.wait_for_stage();
        read_slab(0);
      }
      end_slab(slot, slab + 1, 1, last);
      if (!last) piece.release(slot);
    };

    unsigned slab = 0;
    // Narrow tiles are bound by instructions and branches, and whole stages need fewer of both.
    if constexpr (Tile::kSlabs == 2 && Tile::kTokens <= 64 && Codec::kScaling != Scaling::inline_blocks) {
      const unsigned end =
          __any_sync(kWholeWarp, token_blocks || scales.changes_within_blocks()) ? 0 : slabs & ~1U;
#pragma unroll 1
      for (; slab < end; slab += 2) multiply_stage(slab);
    }
#pragma unroll 1
    for (; slab < slabs; ++slab) multiply_slab(slab);

    // The last stage was kept for the scales of whole tokens.
    const int slot = (piece.stage.slot + Tile::kStages - 1) % Tile::kStages;
    if (gemm.input_scales_per_row == 1) scale_tokens(sums, piece.shared.scales[slot]);
    piece.release(slot);
    scales.finish(sums);
  }

  template <typename Tile>
  static __device__ void finish(const Piece<Tile>& piece, Sums<Tile>& sums) {
    // The scales of groups have brought the factor with them.
    if constexpr (Codec::kFactor != 1 && Codec::kScaling != Scaling::groups) {
      const ThreadRows<Tile::kBlocks> rows(piece.gemm, piece.weight_tile, Tile::kConsumerRows / 2,
                                           Piece<Tile>::warp_row);
      scale_rows(sums, [&](int block, int /*upper*/) {
        return Codec::kFactor * rows.matrices[block]->global_scale(piece.rows.tile.expert);
      });
    }
  }
};

}  // namespace moekit::cuda::sm90
