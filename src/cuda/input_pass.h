#pragma once

#include <cstdint>

#include "cuda/gemm.h"
#include "cuda/token_tiles.h"

namespace moekit::cuda {

// Reorders, scales and quantises the input of a GEMM.
//
// The results are written as FP8 codes for FP8 tensor cores, and otherwise as values of the layer's own
// type, which holds them exactly. MX and NVFP4 block scales are multiplied in, which is exact too; other
// scales are written beside the values, for the GEMM to apply to its sums.
struct InputPass {
  // Null if the GEMM reads its input as it is.
  const void* source = nullptr;
  std::int64_t source_stride = 0;
  void* values = nullptr;   // [rows, depth]
  float* scales = nullptr;  // [rows, scales_per_row]
  int scales_per_row = 0;
  int depth = 0;
  // What a row of the result stands for. Sorted rows are passed tile by tile.
  InputRow rows = InputRow::token;
  // How many rows there are, unless they are sorted.
  int row_count = 0;
  // Equal parts of the work: of all of it, or of each token tile's.
  int pieces = 0;
  InputFormat format = InputFormat::plain;
  DType source_type = DType::bf16;
  bool writes_fp8 = false;
  // 16-bit rows that can be read 16 bytes at a time, in their own order.
  bool reads_vectors = false;
  DType pre_scale_type = DType::fp32;
  Strided order{};
  Strided pre_scale{};
  Strided static_scale{};
};

// A warp takes this many values of a row at a time.
inline constexpr int kPassChunk = 256;

// The blocks that a pass takes, if each does one piece.
inline int pass_blocks(const InputPass& pass, const TokenTiles& tiles) {
  return pass.pieces * (pass.rows == InputRow::sorted ? tiles.capacity : 1);
}

// For back ends whose GEMM kernels do not run the pass themselves.
void run_input_pass(const InputPass& pass, const Slots& slots, const TokenTiles& tiles, void* stream);

}  // namespace moekit::cuda
