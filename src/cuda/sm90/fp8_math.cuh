#pragma once

#include "cuda/formats/thread_rows.cuh"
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
    const int steps = Tile::stages_of(piece.gemm);
    const bool block_scales = piece.gemm.scales_whole_blocks();
    float partial[kTogether][kWidth / 2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, piece.stage.advance()) {
      const int slot = piece.stage.slot;
      const TileDescriptor weights(piece.shared.weights_address(slot) + piece.first_row() * kLineBytes);
      const TileDescriptor tokens(piece.shared.tokens_address(slot));
      piece.wait_for_stage();
      if (step == steps - 1) piece.end_turn();
      Packed<float, 4> token_scales[ceil_div(kWidth, 16)];
      float weight_scales[Tile::kBlocks];
#pragma unroll
      for (int round = 0; round < Tile::kSlabs * Tile::kBlocks; round += kTogether) {
        const int slab = round / Tile::kBlocks;
        const int first_block = round % Tile::kBlocks;
        begin_products();
#pragma unroll
        for (int i = 0; i < 4 * kTogether; ++i) {
          const int row = slab * Tile::kRows + (first_block + i % kTogether) * kBlockRows;
          const int offset = i / kTogether * kStepBytes;
          start_fp8_product(partial[i % kTogether], weights.at(row * kLineBytes + offset),
                            tokens.at(slab * Tile::kSlabBytes + offset), offset > 0);
        }
        commit_products();
        // Or ptxas starts on the scales between the products, which then wait for them.
        if (first_block == 0) __syncwarp();

        // wgmma leaves little of shared memory's bandwidth, so a slab's scales are read once, in wide loads.
        if (first_block == 0) {
          const float* scales = piece.shared.scales[slot] + slab * Tile::kScalesPerBlock;
#pragma unroll
          for (int group = 0; group < ceil_div(kWidth, 16); ++group) {
            token_scales[group] =
                reinterpret_cast<const Packed<float, 4>*>(scales)[4 * group + threadIdx.x % 4];
          }
#pragma unroll
          for (int block = 0; block < Tile::kBlocks; ++block) {
            weight_scales[block] =
                block_scales ? scales[Tile::kTokens + (piece.first_row() + piece.warp_row(block)) / 16] : 1;
          }
        }
        wait_for_products<0>();
        pin(partial);
        for_each_sum(partial, [&](float product, int block, int /*upper*/, int index) {
          const float token_scale = token_scales[index / 8].values[index / 4 % 2 * 2 + index % 2];
          float& sum = sums[first_block + block][index];
          sum = fmaf(product, weight_scales[first_block + block] * token_scale, sum);
        });
      }
      piece.release(slot);
    }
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
