#pragma once

#include "cuda/formats/running_scales.cuh"
#include "cuda/sm90/pipeline.cuh"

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

  template <int kWidth, typename Tile>
  static __device__ __forceinline__ void multiply(const Piece<Tile>& piece, Sums<Tile, kWidth>& sums) {
    static_assert(!Tile::kTakeTurns, "one warpgroup cannot expand weights as fast as they arrive");
    constexpr bool kRescales = Codec::kScaling != Scaling::folded;
    using Scales = RunningScales<Codec, Tile::kBlocks, kWarpgroupThreads>;
    const Gemm& gemm = piece.gemm;
    // The scales borrow the staging buffer, once all warps have stored the last piece from it.
    static_assert(sizeof(typename Scales::Ring) <= Tile::kStagingBytes);
    if constexpr (Scales::kInTensor) sync_warpgroup(piece.consumer);
    Scales scales(gemm,
                  {gemm, piece.weight_tile, Tile::kConsumerRows / 2,
                   [](int /*group*/) { return Piece<Tile>::warp_row(Scales::own_group()); }},
                  piece.rows.tile.expert,
                  reinterpret_cast<typename Scales::Ring&>(piece.shared.staging[piece.consumer]));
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
        codecs[i / 2].expand(2 * unit + i % 2, scales.terms(i / 2), fragments[unit][i / 2][i % 2]);
      pin(fragments[unit]);
    };
    const auto token_scales = [&](int slot, unsigned slab) {
      return piece.shared.scales[slot] + slab % Tile::kSlabs / 2 * Tile::kScalesPerBlock;
    };
    piece.wait_for_stage();
    read_slab(0);
    scales.start(codecs);
    expand(0);

    // Returns whether it was the last. No product may be in flight where a loop repeats, or ptxas reserves
    // its registers for good. And it moves a wait ahead of the expansion that should hide it, unless a branch
    // lies between them.
    const auto multiply_slab = [&](unsigned slab, unsigned in_stage) __attribute__((always_inline)) {
      const int slot = piece.stage.slot;
      const bool last = slab == slabs - 1;
      const bool ends_stage = last || in_stage == Tile::kSlabs - 1;
      const TileDescriptor tokens(piece.shared.tokens_address(slot) + in_stage * Tile::kSlabBytes);
      const auto start_unit = [&](int unit) {
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * Tile::kBlocks; ++i) {
          const int step = i / Tile::kBlocks;
          start_product<Type>(sums[i % Tile::kBlocks], fragments[unit][i % Tile::kBlocks][step],
                              tokens.at((2 * unit + step) * kStepBytes), true);
        }
        commit_products();
      };
      const auto end_unit = [&](bool rescales) {
        wait_for_products<0>();
        pin(sums);
        if (!kRescales || !rescales) return;
        scales.rescale(sums);
        pin(sums);
      };

      start_unit(0);
      bool rescales = scales.advance(codecs, 2);
      expand(1);
      if (ends_stage) piece.stage.advance();
      if (!last) {
        if (ends_stage) piece.wait_for_stage();
        read_slab((in_stage + 1) % Tile::kSlabs);
      }
      if (kRescales && rescales) end_unit(true);

      start_unit(1);
      wait_for_products<1>();
      rescales = false;
      if (!last) {
        rescales = scales.advance(codecs, 0);
        expand(0);
      }
      end_unit(rescales);

      if constexpr (kTakesBlocks && Tile::kTokens <= kMostTokensInBlocks) {
        if (token_blocks && (last || in_stage % 2 == 1)) {
          rescale_tokens(sums, token_scales(slot, in_stage), token_scales(piece.stage.slot, in_stage + 1),
                         last);
          pin(sums);
        }
      }
      if (ends_stage && !last) piece.release(slot);
      return last;
    };
#pragma unroll 1
    for (unsigned slab = 0;; ++slab) {
      // Narrow tiles are bound by instructions, and unrolling a stage saves a tenth of them.
      if constexpr (Tile::kSlabs == 2 && Tile::kTokens <= (kRescales ? 32 : 64)) {
        if (multiply_slab(slab, 0)) break;
        ++slab;
        if (multiply_slab(slab, 1)) break;
      } else {
        if (multiply_slab(slab, slab % Tile::kSlabs)) break;
      }
    }

    // The last stage was kept for the scales of whole tokens.
    const int slot = (piece.stage.slot + Tile::kStages - 1) % Tile::kStages;
    if (gemm.input_scales_per_row == 1) scale_tokens(sums, piece.shared.scales[slot]);
    piece.release(slot);
    scales.finish(sums);
  }

  template <typename Tile>
  static __device__ void finish(const Piece<Tile>& piece, Sums<Tile>& sums) {
    if constexpr (Codec::kFactor != 1) {
      const ThreadRows<Tile::kBlocks> rows(piece.gemm, piece.weight_tile, Tile::kConsumerRows / 2,
                                           Piece<Tile>::warp_row);
      scale_rows(sums, [&](int block, int /*upper*/) {
        return Codec::kFactor * rows.matrices[block]->global_scale(piece.rows.tile.expert);
      });
    }
  }
};

}  // namespace moekit::cuda::sm90
