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

// No token tile is longer.
inline constexpr int kTileEdge = 256;

// Tells TMA how to move `box_rows` rows of a token tile, by one line. TMA clips a box only at the edges of a
// tensor, so this one has kTileEdge rows, and a third dimension that slides its edge to any row of the
// matrix.
CUtensorMap tile_rows_map(const SortedRows& matrix, int box_rows);

}  // namespace moekit::cuda::sm90
