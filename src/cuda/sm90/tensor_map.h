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

enum class RecordPart : std::uint8_t { values, scales };

// The same for packed weights: that part of 16 rows of `slabs` adjacent records. A box's coordinates are 0,
// which half of the record, the slab, the row of records and the expert.
CUtensorMap record_map(const Gemm& gemm, int half, RecordPart part, int slabs);

}  // namespace moekit::cuda::sm90
