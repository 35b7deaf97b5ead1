#pragma once

#include "cuda/formats/group_scales.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace moekit::cuda::sm90 {

// A codec expands the weights into registers, 32 inputs at a time, while wgmma multiplies the 32 before.
template <typename Codec>
struct ExpandingMath {
  using Type = typename Codec::Type;
  static constexpr bool kGroups = Codec::kScaling != Scaling::folded;
  static constexpr Family kFamily = kGroups ? Family::expanded_groups : Family::expanded;
  static constexpr int kBits = Codec::kBits;
  static constexpr int kRecordBytes = Codec::kRecordBytes;
  static constexpr bool kTransposed = false;

  template <int kWidth, typename Tile>
  static __device__ void multiply(const Piece<Tile>& piece, Sums<Tile, kWidth>& sums) {
    static_assert(!Tile::kTakeTurns, "one warpgroup cannot expand weights as fast as they arrive");
    const Gemm& gemm = piece.gemm;
    RowScales<Codec, Tile::kBlocks> scales(gemm, rows_of(piece), piece.rows.tile.expert);
    const bool token_blocks = gemm.input_scales_per_row > 1;
    const unsigned slabs = ceil_div(gemm.depth, kRecordDepth);
    Sums<Tile, kWidth> group_sums = {};
    Sums<Tile, kWidth>& products = kGroups ? group_sums : sums;
    pin(products);

    Codec codecs[Tile::kBlocks];
    const auto read_slab = [&](int in_stage) {
      const WeightTile<Tile::kRows, Tile::kSlabs> weights{piece.shared.stages[piece.stage.slot]};
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; ++block) {
        codecs[block].read(weights, piece.first_row() + piece.warp_row(block), in_stage);
      }
    };
    Fragment fragments[2][Tile::kBlocks][2];
    piece.wait_for_stage();
    read_slab(0);
    scales.expand(codecs, 0, fragments[0]);

    // No product may be in flight where the loop repeats, or ptxas reserves its registers for good.
    bool adds = false;
    __builtin_assume(slabs > 0);
#pragma unroll 1
    for (unsigned slab = 0; slab < slabs; ++slab) {
      const int slot = piece.stage.slot;
      const int in_stage = slab % Tile::kSlabs;
      const bool last = slab == slabs - 1;
      const bool ends_stage = last || in_stage == Tile::kSlabs - 1;
      const TileDescriptor tokens(piece.shared.tokens_address(slot) + in_stage * Tile::kSlabBytes);
      const float* token_scales = gemm.input_scales == nullptr
                                      ? nullptr
                                      : piece.shared.scales[slot] + in_stage / 2 * Tile::kScalesPerBlock;
#pragma unroll
      for (int unit = 0; unit < 2; ++unit) {
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * Tile::kBlocks; ++i) {
          const int step = i / Tile::kBlocks;
          start_product<Type>(products[i % Tile::kBlocks], fragments[unit][i % Tile::kBlocks][step],
                              tokens.at((2 * unit + step) * kStepBytes), !kGroups || step > 0 || adds);
        }
        commit_products();

        // Expand the next unit. After the last slab that repeats an old one, and goes unused.
        scales.enter(codecs, 2 * unit);
        if (unit == 1) {
          if (ends_stage) piece.stage.advance();
          if (ends_stage && !last) piece.wait_for_stage();
          if (!last) read_slab(ends_stage ? 0 : in_stage + 1);
        }
        scales.expand(codecs, 2 - 2 * unit, fragments[1 - unit]);
        pin(fragments[1 - unit]);
        wait_for_products<0>();
        pin(products);

        if constexpr (kGroups) {
          adds = !scales.changes() && !(unit == 1 && (last || (token_blocks && slab % 2 == 1)));
          if (!adds) add_scaled(sums, products, scales, token_scales);
        }
      }
      if (ends_stage && (kGroups || !last)) piece.release(slot);
    }
    // Without groups, the last stage is kept for the scales of whole tokens.
    if constexpr (!kGroups) {
      const int slot = (piece.stage.slot + Tile::kStages - 1) % Tile::kStages;
      if (gemm.input_scales != nullptr) scale_tokens(sums, piece.shared.scales[slot]);
      piece.release(slot);
    }
  }

  template <typename Tile>
  static __device__ void finish(const Piece<Tile>& piece, Sums<Tile>& sums) {
    if constexpr (Codec::kFactor != 1) {
      const ThreadRows<Tile::kBlocks> rows = rows_of(piece);
      scale_rows(sums, [&](int block, int /*upper*/) {
        return Codec::kFactor * rows.matrices[block]->global_scale(piece.rows.tile.expert);
      });
    }
  }

 private:
  template <typename Tile>
  static __device__ ThreadRows<Tile::kBlocks> rows_of(const Piece<Tile>& piece) {
    return {piece.gemm, piece.weight_tile, Tile::kConsumerRows / 2, Piece<Tile>::warp_row};
  }
};

}  // namespace moekit::cuda::sm90
