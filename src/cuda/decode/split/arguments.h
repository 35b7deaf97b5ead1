#pragma once

#include <array>

#include "cuda/decode/weight_maps.h"
#include "cuda/fast_divisor.h"
#include "cuda/input_pass.h"
#include "cuda/token_tiles.h"

namespace moekit::cuda::decode::split {

// A unit of work is a tile of tokens times two halves of weight rows. It is multiplied a stage at a time.
inline constexpr int kMostTileRows = 8;
inline constexpr int kHalfRows = kBoxRows;
inline constexpr int kUnitRows = 2 * kHalfRows;
// Each block sorts the slots, and holds its inputs, in shared memory.
inline constexpr int kMostSlots = 256;
inline constexpr int kInputBytes = 65 * 1024;

constexpr int stage_depth(int weight_bits) { return weight_bits == 16 ? kInputBlock : 2 * kInputBlock; }

// E4M3 weights and inputs are multiplied in fp16, whatever the layer's type: one instruction expands two.
inline bool multiplies_codes(Format format, InputFormat input) {
  return storage_type(format) == DType::fp8_e4m3 && input != InputFormat::plain &&
         input != InputFormat::mxfp8 && input != InputFormat::mxfp4;
}

// One of the two GEMMs.
struct Phase {
  // The units of a tile, and the stages of a unit.
  FastDivisor parts{};
  FastDivisor stages{};
  // Of a row of inputs in shared memory: a multiple of kPassChunk.
  int padded_depth = 0;
  // How far into a unit's outputs its second half starts.
  int second_half_offset = 0;
  std::array<FastDivisor, 2> scale_rows{};
  FastDivisor scale_columns{};
  // Only says how to quantise the input.
  InputPass pass{};
  // Its input is as it was before any pass. Without a gate, `gate` repeats `up`.
  Gemm gemm{};

  // The extra bytes spread rows over the banks.
  [[nodiscard]] MOEKIT_HOST_DEVICE int row_bytes() const { return 2 * padded_depth + kVectorBytes; }
  [[nodiscard]] MOEKIT_HOST_DEVICE const Matrices& half(int index) const {
    return index == 0 ? gemm.gate : gemm.up;
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE int first_row(int part, int half) const {
    return part * (kHalfRows + second_half_offset) + half * second_half_offset;
  }
};

struct Arguments {
  Slots slots{};
  int tile_rows = 0;
  FastDivisor top_k{};
  FastDivisor blocks{};
  // For each block, the number of the last launch in which it started, and in which its share of GEMM 1
  // ended.
  unsigned* started = nullptr;
  unsigned* finished = nullptr;
  std::array<Phase, 2> phases{};
  std::array<WeightMaps, 2> maps{};
};

// Each is compiled in a file of its own.
void launch_dense(const Arguments& arguments, void* stream);
void launch_eight_bits(const Arguments& arguments, void* stream);
void launch_four_bits(const Arguments& arguments, void* stream);

}  // namespace moekit::cuda::decode::split
