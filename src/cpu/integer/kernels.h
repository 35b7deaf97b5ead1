#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "cpu/product.h"

// 4-bit weights times bf16 tokens with x86's 8-bit dot products, which take 32 or 64 weights at once.
// No input is rounded. The 64 inputs of a step are written as integers of three bytes, times a power of two
// that they share. The few that this cannot hold exactly are left over, and multiplied in fp32.
namespace moekit::cpu::integer {

#ifdef __x86_64__
inline constexpr bool kIsBuilt = true;
#else
inline constexpr bool kIsBuilt = false;
#endif

// A tile has this many rows of weights, each in a lane of its own.
inline constexpr int kRows = 16;
inline constexpr int kStep = 64;
inline constexpr int kStepBytes = kStep / 2;
// A dot product takes four inputs: the even or the odd ones of eight.
inline constexpr int kQuads = kStep / 4;
inline constexpr int kDigits = 3;
// The most scales that a row has in a step.
inline constexpr int kMaxBlocks = 4;

// The power of two that a step's integers count in, and what turns an input into an integer.
struct StepUnit {
  float unit;
  float inverse;
};

// For integers of `bits` and a sign, from the biased exponent of the step's largest input.
constexpr StepUnit unit_for(int largest, int bits) {
  // Between these, no unit or product leaves fp32's normal range.
  constexpr int kLeastExponent = 24;
  constexpr int kMostExponent = 200;
  const int exponent = std::clamp(largest, kLeastExponent, kMostExponent) + 1 - bits;
  // Beside a huge input, infinity or NaN, every input but zero is left over.
  const int inverse = largest > kMostExponent ? 0 : 254 - exponent;
  return {std::bit_cast<float>(exponent << 23), std::bit_cast<float>(inverse << 23)};
}

// The input of a step that a bit of SplitStep::leftovers stands for.
constexpr unsigned input_of(unsigned bit) { return (bit & 32) + bit % 16 * 2 + bit / 16 % 2; }

// What a format's nibbles stand for: (levels[nibble] − offset)·unit.
struct Levels {
  std::array<std::uint8_t, 16> levels;
  int offset;
  float unit;
  // The inputs that share a scale in any grid: 16 or 32.
  int block;
};

// One token's inputs of one step.
struct SplitStep {
  // Four signed bytes each, lowest digit first.
  std::array<std::array<std::int32_t, kDigits>, kQuads> digits;
  // −offset·Σ integers for each 16 inputs, over the block that holds them.
  std::array<std::int32_t, kMaxBlocks> corrections;
  // Bit 4·quad + byte is set for an input that is left over. Its digits are zero.
  std::uint64_t leftovers;
  // What 1 stands for, times the levels' unit.
  float unit;
};

// A float for each row.
struct alignas(kCacheLine) Column {
  std::array<float, kRows> rows;
};

// kRows rows of codes, by some steps.
struct Tile {
  const Levels* levels;
  const std::uint8_t* codes;
  std::int64_t row_stride;
  int steps;
  // By group. Zero points are given as the offset less each of them, or are null.
  const Column* scales;
  const Column* zero_points;
  // The group of each block.
  const std::int16_t* groups;
  const TokenRows* tokens;
  std::int64_t first_input;
  // [steps, tokens]
  const SplitStep* split;
  // For each step, a bit for each token that has leftovers.
  const std::uint64_t* unfinished;
  // Where the codes of a later tile start. An integer, since that tile may reach past the tensor.
  std::uintptr_t ahead;
};

// Splits kStep inputs of one token.
using SplitInputs = void(const Levels& levels, const std::uint16_t* inputs, SplitStep& step);

// Turns kRows rows of scales into columns, of which it writes up to a multiple of 16. Those of fp8_e4m3 come
// out 256 times too small. The type uint8 stands for zero points.
using ToColumns = void(const void* values, DType type, std::int64_t row_stride, int groups, Column* columns);

// Adds the tile's products to `sums`, whose tokens are kSumsStride apart.
using MultiplyTile = void(const Tile& tile, float* sums);

// Digits have 8 bits.
namespace avx512 {
SplitInputs split_step;
ToColumns to_columns;
MultiplyTile multiply_tile;
}  // namespace avx512

// Digits have 7 bits, since their products are summed in 16.
namespace avx2 {
SplitInputs split_step;
ToColumns to_columns;
MultiplyTile multiply_tile;
}  // namespace avx2

}  // namespace moekit::cpu::integer
