#pragma once

#include "cuda/gemm.h"
#include "cuda/token_tiles.h"

// How kernels that launch one block for each tile find their tile.
namespace moekit::cuda {

// Several blocks take a part each of a tile's depth.
struct DepthSplit {
  int parts = 1;
  // For each tile, the blocks that are done. Zero between launches.
  unsigned* arrivals = nullptr;
  // Each part's sums, for each sorted row and each weight row of each tile.
  float* sums = nullptr;
};

struct BlockGemm {
  Gemm gemm{};
  Slots slots{};
  // With only a capacity, the blocks sort for themselves.
  TokenTiles tiles{};
  // If not 0, the product is dense: expert 0 takes this many rows.
  int dense_rows = 0;
  // Only sm80's narrow tiles follow it.
  DepthSplit split{};
};

inline constexpr int kBandTiles = 16;

inline std::int64_t block_count(const BlockGemm& work, int weight_rows, int tile_rows) {
  const int token_tiles = work.dense_rows > 0 ? ceil_div(work.dense_rows, tile_rows) : work.tiles.capacity;
  return std::int64_t{token_tiles} * work.gemm.weight_tiles(weight_rows);
}

#ifdef __CUDACC__
struct BlockTile {
  // Of zero rows if the routing left no work for this block.
  TokenTile tokens;
  int weight_tile;
};

__device__ inline BlockTile find_block_tile(const BlockGemm& work, const TokenTiles& tiles, int block,
                                            int weight_rows, int tile_rows) {
  const bool dense = work.dense_rows > 0;
  const int token_tiles = dense ? ceil_div(work.dense_rows, tile_rows) : *tiles.count;
  const int weight_tiles = work.gemm.weight_tiles(weight_rows);
  if (block / weight_tiles >= token_tiles) return {};
  const TilePair pair = nth_tile_pair(block, token_tiles, weight_tiles, kBandTiles);
  if (!dense) return {tiles.tiles[pair.token_tile], pair.weight_tile};
  const int first_row = pair.token_tile * tile_rows;
  return {{0, first_row, min(tile_rows, work.dense_rows - first_row), work.dense_rows}, pair.weight_tile};
}
#endif

}  // namespace moekit::cuda
