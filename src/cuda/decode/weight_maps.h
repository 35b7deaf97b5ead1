#pragma once

#include <cuda.h>

#include <array>

#include "cuda/gemm.h"

namespace moekit::cuda::decode {

// A box of weights has this many rows, and 128 bytes of each.
inline constexpr int kBoxRows = 16;

constexpr int weight_bits(Format format) { return is_four_bit(format) ? 4 : is_quantized(format) ? 8 : 16; }
constexpr int box_depth(int weight_bits) { return 128 * 8 / weight_bits; }

// Of the gate and of the up projection, or twice of the one matrix. Only FP4 records have scales among the
// weights.
struct WeightMaps {
  std::array<CUtensorMap, 2> values{};
  std::array<CUtensorMap, 2> scales{};
};

WeightMaps maps_of(const Gemm& gemm);

}  // namespace moekit::cuda::decode
