#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/element.cuh"
#include "cuda/packed_layout.h"

// What the weight codecs share. A codec expands a warp's 16 rows by 64 inputs from shared memory into
// fragments of the 16-bit type T, without rounding. mma.sync and wgmma take the same fragments.
//
// A codec has:
//   kBits; kScaling; kFactor, by which its sums must be multiplied;
//   read(tile, first of the 16 rows, slab of 64 inputs);
//   expand(step of 16 inputs, zero points, fragment);
//   with Scaling::inline_blocks, scale(step, upper row).
namespace moekit::cuda {

enum class Scaling : std::uint8_t {
  // The fragments already hold scale times value.
  folded,
  // The sums of each 32 inputs are multiplied by a scale that came with the values.
  inline_blocks,
  // The sums of each group are multiplied by a scale from the projection's own tensor.
  groups,
};

// Of a lane's two rows.
using ZeroPoints = std::uint32_t[2];

// The weights of one pipeline stage: kSlabs runs of 64 inputs of each of kRows rows.
// 8-bit ones lie in swizzled lines, [slab / 2][row]; 4-bit ones in records, [row / 32][slab].
template <int kRows, int kSlabs>
struct WeightTile {
  const unsigned char* bytes;

  [[nodiscard]] __device__ const unsigned char* record(int row, int slab, int record_size) const {
    return bytes + (row / kRecordRows * kSlabs + slab) * record_size;
  }
  [[nodiscard]] __device__ const unsigned char* lines(int slab) const {
    return bytes + slab / 2 * kRows * kLineBytes;
  }
};

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

constexpr std::uint32_t both_halves(std::uint32_t bits) { return bits * 0x10001; }

// The bits of 2^exponent in T.
template <typename T>
constexpr std::uint32_t power_of_two(int exponent) {
  return kIsHalf<T> ? (exponent + 15) << 10 : (exponent + 127) << 7;
}

// a·b + c on pairs. It keeps subnormals.
template <typename T>
__device__ std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t result;
  if constexpr (kIsHalf<T>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <typename T>
__device__ std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  return fma_pairs<T>(a, b, both_halves(0x8000));
}

template <typename T>
__device__ std::uint32_t subtract_pairs(std::uint32_t a, std::uint32_t b) {
  return fma_pairs<T>(b, both_halves(0x8000 | power_of_two<T>(0)), a);
}

// (a & mask) | b in one instruction, which the compiler does not find when two operands are constants.
__device__ inline std::uint32_t masked_or(std::uint32_t a, std::uint32_t mask, std::uint32_t b) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// The power of two at which T's mantissa counts integers: OR-ing n into it adds n.
template <typename T>
inline constexpr std::uint32_t kIntegerBase = both_halves(power_of_two<T>(kIsHalf<T> ? 10 : 7));

// A lane's four words of a record.
class RecordWords {
 public:
  RecordWords() = default;
  __device__ RecordWords(const unsigned char* record, int row)
      : words_(*reinterpret_cast<const Packed<std::uint32_t, 4>*>(
            record + (row % kRecordRows / 16 * kWarpSize + lane_index()) * kChunkBytes)) {}

  [[nodiscard]] __device__ std::uint32_t operator[](int step) const { return words_.values[step]; }

 private:
  Packed<std::uint32_t, 4> words_;
};

// A lane's view of 8-bit rows, which are read where they lie.
class ByteRows {
 public:
  ByteRows() = default;
  __device__ ByteRows(const unsigned char* lines, int row, int slab)
      : lines_(lines), offset_(swizzled(row + lane_index() / 4, slab % 2 * 4) + lane_index() % 4 * 2) {}

  // The two bytes of one register of a fragment, in the low 16 bits.
  [[nodiscard]] __device__ std::uint32_t pair(int step, int index) const {
    return *reinterpret_cast<const std::uint16_t*>(lines_ + (offset_ ^ step * kChunkBytes) +
                                                   index % 2 * 8 * kLineBytes + index / 2 * 8);
  }

 private:
  const unsigned char* lines_;
  std::uint32_t offset_;
};

}  // namespace moekit::cuda
