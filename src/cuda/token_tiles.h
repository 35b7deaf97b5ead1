#pragma once

#include <algorithm>
#include <cstdint>

#include "layer/host_device.h"

namespace moekit::cuda {

// Consecutive sorted rows of one expert, which a GEMM multiplies together.
struct alignas(16) TokenTile {
  int expert;
  int first_row;
  int rows;
  // All rows of the expert. If that equals `rows`, no other tile wants these weights.
  int expert_rows;
};

// What the sort tells the GEMMs. All of it is on the device.
struct TokenTiles {
  TokenTile* tiles = nullptr;
  int* count = nullptr;
  // Each sorted row's slot.
  int* slots = nullptr;
  // An upper bound of *count.
  int capacity = 0;
};

// Tiles are cut at multiples of this many rows, and no kernel's tile is smaller.
inline constexpr int kTileRowStep = 16;

// Up to this many slots, kernels that launch a block for each tile of kTileRowStep rows can sort in each
// block. With more, that costs their many blocks more than a launch.
inline constexpr int kSlotsSortedInBlock = 16;

inline int most_token_tiles(int experts, std::int64_t slots, int tile_rows) {
  const std::int64_t touched = std::min<std::int64_t>(experts, slots);
  return static_cast<int>(touched + (slots - touched) / tile_rows);
}

struct TilePair {
  int token_tile;
  int weight_tile;
};

// The order of a GEMM's work: a band of token tiles meets each weight tile in turn, so that blocks which run
// together share both operands in L2.
MOEKIT_HOST_DEVICE inline TilePair nth_tile_pair(unsigned index, unsigned token_tiles, unsigned weight_tiles,
                                                 unsigned band) {
  const unsigned band_start = index / (weight_tiles * band) * band;
  const unsigned band_tiles = std::min(band, token_tiles - band_start);
  const unsigned in_band = index - band_start * weight_tiles;
  return {static_cast<int>(band_start + in_band % band_tiles), static_cast<int>(in_band / band_tiles)};
}

}  // namespace moekit::cuda
