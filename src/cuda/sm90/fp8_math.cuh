#pragma once

#include "cuda/formats/group_scales.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace moekit::cuda::sm90 {

// FP8 wgmma keeps only about 14 bits of its sums. So whatever the scales, it sums 128 inputs at a time, and
// the ordinary cores add those sums in fp32 while the other consumer has the tensor cores.
template <typename T>
struct Fp8Math {
  using Type = T;
  static constexpr Family kFamily = Family::fp8;
  static constexpr int kBits = 8;
  static constexpr int kRecordBytes = 0;
  static constexpr bool kTransposed = false;

  template <int kWidth, typename Tile>
  static __device__ void multiply(const Piece<Tile>& piece, Sums<Tile, kWidth>& sums) {
    // As many blocks are multiplied together as have room for a second set of sums.
    constexpr int kTogether = kWidth <= 64 ? Tile::kBlocks : 1;
    // Left alone, consumers that share a tile multiply at the same time, then both leave the tensor cores
    // idle.
    constexpr bool kAlternates = !Tile::kTakeTurns && kWidth > 32;
    // The scales of this many times 8 tokens are fetched while the products run.
    constexpr int kEarly = kWidth <= 112 ? kWidth / 8 : 6;
    const int steps = Tile::stages_of(piece.gemm);
    const bool block_scales = piece.gemm.scales_whole_blocks();
    float partial[kTogether][kWidth / 2] = {};
    if (kAlternates && piece.consumer == 1) pass_baton(1);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, piece.stage.advance()) {
      const int slot = piece.stage.slot;
      const TileDescriptor weights(piece.shared.weights_address(slot) + piece.first_row() * kLineBytes);
      const TileDescriptor tokens(piece.shared.tokens_address(slot));
      piece.wait_for_stage();
      if (step == steps - 1) piece.end_turn();
#pragma unroll
      for (int round = 0; round < Tile::kSlabs * Tile::kBlocks; round += kTogether) {
        const int slab = round / Tile::kBlocks;
        const int first_block = round % Tile::kBlocks;
        if (kAlternates) wait_for_baton(piece.consumer);
        begin_products();
#pragma unroll
        for (int i = 0; i < 4 * kTogether; ++i) {
          const int row = slab * Tile::kRows + (first_block + i % kTogether) * kBlockRows;
          const int offset = i / kTogether * kStepBytes;
          start_fp8_product(partial[i % kTogether], weights.at(row * kLineBytes + offset),
                            tokens.at(slab * Tile::kSlabBytes + offset), offset > 0);
        }
        commit_products();
        if (kAlternates) pass_baton(piece.consumer);

        const float* scales = piece.shared.scales[slot] + slab * Tile::kScalesPerBlock;
        float weight_scales[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          weight_scales[i] =
              block_scales
                  ? scales[Tile::kTokens + (piece.first_row() + piece.warp_row(first_block + i)) / 16]
                  : 1;
        }
        float factors[kWidth / 8][kTogether][2];
        const auto find_factors = [&](int group) {
          const float2 pair = scales_of_tokens(scales, group);
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            factors[group][i][0] = weight_scales[i] * pair.x;
            factors[group][i][1] = weight_scales[i] * pair.y;
          }
        };
#pragma unroll
        for (int group = 0; group < kEarly; ++group) {
          find_factors(group);
          pin(factors[group]);
        }
        wait_for_products<0>();
        pin(partial);
#pragma unroll
        for (int group = 0; group < kWidth / 8; ++group) {
          if (group >= kEarly) find_factors(group);
#pragma unroll
          for (int i = 0; i < 4 * kTogether; ++i) {
            float& sum = sums[first_block + i / 4][4 * group + i % 4];
            sum = fmaf(partial[i / 4][4 * group + i % 4], factors[group][i / 4][i % 2], sum);
          }
        }
      }
      piece.release(slot);
    }
    if (kAlternates && piece.consumer == 0) wait_for_baton(0);
  }

  template <typename Tile>
  static __device__ void finish(const Piece<Tile>& piece, Sums<Tile>& sums) {
    const Gemm& gemm = piece.gemm;
    if (gemm.scales_whole_blocks()) return;
    const ThreadRows<Tile::kBlocks> rows(gemm, piece.weight_tile, Tile::kConsumerRows / 2,
                                         Piece<Tile>::warp_row);
    scale_rows(sums, [&](int block, int upper) {
      const Matrices& matrices = *rows.matrices[block];
      return static_cast<const float*>(
          matrices.scales
              .data)[rows.first_scale(gemm, piece.rows.tile.expert, block, upper) +
                     matrices.scales.index(0, 0, matrices.grid.column_offset / matrices.grid.columns)];
    });
  }
};

}  // namespace moekit::cuda::sm90
