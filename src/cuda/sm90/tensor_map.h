#pragma once

#include <cuda.h>

#include "cuda/gemm.h"

namespace moekit::cuda::sm90 {

// Tells TMA how to load one half of a weight tile: `half_rows` rows by one line of 128 bytes.
CUtensorMap weight_map(const Gemm& gemm, int half, int half_rows);

// A matrix of sorted rows.
struct SortedRows {
  const void* data;
  DType type;
  int rows;
  int columns;
  std::int64_t stride;
};

// Tells TMA how to move `box_rows` rows of a token tile, by one line.
//
// TMA clips a box only at the edges of a tensor. So this one has kTileEdge rows, a third dimension that
// slides them along the matrix, and a fourth whose kTileEdge steps wrap round to kTileEdge rows back. A start
// before the matrix would not do: loads fault unless that address is mapped, even if they never read it.
inline constexpr int kTileEdge = 1 << 30;
CUtensorMap tile_rows_map(const SortedRows& matrix, int box_rows);

}  // namespace moekit::cuda::sm90
