#pragma once

#include "cuda/sm90/pipeline.cuh"

// Each *_math.cuh has the main loop of one Family, as a class with:
//   the constants that Tile needs;
//   multiply<width>(piece, sums), which takes the piece's stages from the ring and adds to sums that are
//   zero; finish(piece, sums), for what is the same at every width.
namespace moekit::cuda::sm90 {

template <typename T, bool kWeightsTransposed>
struct DenseMath {
  using Type = T;
  static constexpr Family kFamily = Family::dense;
  static constexpr int kBits = 16;
  static constexpr int kRecordBytes = 0;
  static constexpr bool kTransposed = kWeightsTransposed;

  template <int kWidth, typename Tile>
  static __device__ void multiply(const Piece<Tile>& piece, Sums<Tile, kWidth>& sums) {
    // One instruction covers 16 inputs: 32 bytes of each line or, of transposed weights, 16 lines.
    constexpr int kWeightStep = kTransposed ? 16 * kLineBytes : kStepBytes;
    const int steps = Tile::stages_of(piece.gemm);
    const int releases = piece.keeps_stages ? steps - kKeptStages : steps;
    int previous = 0;
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, piece.stage.advance()) {
      const TileDescriptor weights(piece.shared.weights_address(piece.stage.slot) +
                                   piece.first_row() * kLineBytes);
      const TileDescriptor tokens(piece.shared.tokens_address(piece.stage.slot));
      piece.wait_for_stage();
      begin_products();
#pragma unroll
      for (int part = 0; part < 4 * Tile::kSlabs; ++part) {
#pragma unroll
        for (int block = 0; block < Tile::kBlocks; ++block) {
          start_product<T, kTransposed>(
              sums[block],
              weights.at((part / 4 * Tile::kRows + block * kBlockRows) * kLineBytes + part % 4 * kWeightStep),
              tokens.at(part / 4 * Tile::kSlabBytes + part % 4 * kStepBytes), part > 0 || step > 0);
        }
      }
      commit_products();
      // The stage before this one has now been read.
      wait_for_products<1>();
      if (step > 0 && step <= releases) piece.release(previous);
      previous = piece.stage.slot;
    }
    piece.end_turn();
    wait_for_products<0>();
    pin(sums);
    if (!piece.keeps_stages) piece.release(previous);
  }

  template <typename Tile>
  static __device__ void finish(const Piece<Tile>& /*piece*/, Sums<Tile>& /*sums*/) {}
};

}  // namespace moekit::cuda::sm90
