#pragma once

#include "cuda/gemm.h"

// Which layers are multiplied by FP8 wgmma.
namespace moekit::cuda::sm90 {

inline bool has_fp8_operands(const LayerSpec& spec) {
  return storage_type(spec->format) == DType::fp8_e4m3 && spec->format != Format::mxfp8 &&
         spec->input_format != InputFormat::plain;
}

// Whether one scale serves each whole row, or each 16 rows by 128 inputs.
inline bool suits_fp8_cores(const Projection& projection, int depth) {
  const ScaleGrid& grid = projection.grid;
  if (!projection.weight.given() || grid.column_offset % grid.columns + depth <= grid.columns) return true;
  return grid.rows % 16 == 0 && grid.row_offset % 16 == 0 && grid.columns == kInputBlock &&
         grid.column_offset % kInputBlock == 0;
}

inline bool suits_fp8_cores(const LayerSpec& spec, const ExpertWeights& weights) {
  return suits_fp8_cores(weights.gate, spec->hidden) && suits_fp8_cores(weights.up, spec->hidden) &&
         suits_fp8_cores(weights.down, spec->inter);
}

}  // namespace moekit::cuda::sm90
