#pragma once

#include "cuda/formats/fragment.cuh"
#include "cuda/gemm.h"

namespace moekit::cuda {

// The index of a row's first scale.
__device__ inline std::int64_t scale_of_row(const Matrices& matrices, int expert, unsigned row) {
  const ScaleGrid& grid = matrices.grid;
  return matrices.scales.index(expert, grid.rows == 1 ? row : (row + grid.row_offset) / grid.rows, 0);
}

// The rows whose sums a thread holds: two, 8 apart, in each of kGroups groups of 16.
template <int kGroups>
struct ThreadRows {
  const Matrices* matrices[kGroups];
  int lower_row[kGroups];

  // `tile_row(group)` is a group's first row within a tile of two halves of `half_rows`.
  template <typename TileRow>
  __device__ ThreadRows(const Gemm& gemm, int weight_tile, int half_rows, TileRow tile_row) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int half = tile_row(group) / half_rows;
      matrices[group] = &gemm.matrices_of_half(half);
      lower_row[group] = gemm.first_row_of_half(weight_tile, half, half_rows) + tile_row(group) % half_rows +
                         lane_index() / 4;
    }
  }

  // Rows past the edge, which are never stored, take the last one's scales.
  [[nodiscard]] __device__ std::int64_t first_scale(const Gemm& gemm, int expert, int group,
                                                    int upper) const {
    return scale_of_row(*matrices[group], expert, min(lower_row[group] + 8 * upper, gemm.width - 1));
  }
};

}  // namespace moekit::cuda
