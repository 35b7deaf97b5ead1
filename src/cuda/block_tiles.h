#pragma once

#include "cuda/gemm.h"
#include "cuda/token_tiles.h"

// How kernels that launch one block for each tile find their tile.
namespace moekit::cuda {

struct BlockGemm {
  Gemm gemm{};
  Slots slots{};
  // Without `tiles.tiles`, the product is dense: expert 0 takes all of `dense_rows` rows.
  TokenTiles tiles{};
  int dense_rows = 0;
};

inline constexpr int kBandTiles = 16;

inline std::int64_t block_count(const BlockGemm& work, int weight_rows, int tile_rows) {
  const int token_tiles =
      work.tiles.tiles == nullptr ? ceil_div(work.dense_rows, tile_rows) : work.tiles.capacity;
  return std::int64_t{token_tiles} * work.gemm.weight_tiles(weight_rows);
}

#ifdef __CUDACC__
struct BlockTile {
  // Of zero rows if the routing left no work for this block.
  TokenTile tokens;
  int weight_tile;
};

__device__ inline BlockTile find_block_tile(const BlockGemm& work, int block, int weight_rows,
                                            int tile_rows) {
  const bool dense = work.tiles.tiles == nullptr;
  const int token_tiles = dense ? ceil_div(work.dense_rows, tile_rows) : *work.tiles.count;
  const int weight_tiles = work.gemm.weight_tiles(weight_rows);
  if (block / weight_tiles >= token_tiles) return {};
  const TilePair pair = nth_tile_pair(block, token_tiles, weight_tiles, kBandTiles);
  if (!dense) return {work.tiles.tiles[pair.token_tile], pair.weight_tile};
  const int first_row = pair.token_tile * tile_rows;
  return {{0, first_row, min(tile_rows, work.dense_rows - first_row), work.dense_rows}, pair.weight_tile};
}
#endif

}  // namespace moekit::cuda
