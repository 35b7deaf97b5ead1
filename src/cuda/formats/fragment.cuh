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
//   expand(step of 16 inputs, row terms, fragment);
//   with Scaling::groups, kPlainTerm, the term of a row that has none of its own;
//   with Scaling::inline_blocks, scale(step, upper row).
namespace moekit::cuda {

// What sums lack when MX scales are folded into bf16 weights.
inline constexpr float kMxFactor = static_cast<float>(std::uint64_t{1} << kMxfp4Shift);

enum class Scaling : std::uint8_t {
  // The fragments already hold scale times value.
  folded,
  // The sums of each 32 inputs are multiplied by a scale that came with the values.
  inline_blocks,
  // The sums of each group are multiplied by a scale from the projection's own tensor.
  groups,
  // Each 32 inputs have a power of two in that tensor, which goes into the fragments as the row's term.
  exponents,
};

// What a codec needs to know of the current group of each of a lane's two rows, such as its zero point.
using RowTerms = std::uint32_t[2];

template <int kRecordBytes>
inline constexpr int kHalfScaleBytes = (kRecordBytes - kRecordValueBytes) / 2;

// The weights of one pipeline stage: kSlabs runs of 64 inputs of each of kRows rows.
// 8-bit ones lie in swizzled lines, [slab / 2][row]; 4-bit ones in records, [row / 32][slab].
template <int kRows, int kSlabs>
struct WeightTile {
  const unsigned char* bytes;

  // Those of the 16 rows from `row`.
  template <int kRecordBytes>
  [[nodiscard]] __device__ const unsigned char* values(unsigned row, int slab) const {
    return record<kRecordBytes>(row, slab) + row / 16 % 2 * (kRecordValueBytes / 2);
  }
  template <int kRecordBytes>
  [[nodiscard]] __device__ const unsigned char* scales(unsigned row, int slab) const {
    return record<kRecordBytes>(row, slab) + kRecordValueBytes + row / 16 % 2 * kHalfScaleBytes<kRecordBytes>;
  }
  template <int kRecordBytes>
  [[nodiscard]] __device__ const unsigned char* record(unsigned row, int slab) const {
    return bytes + slab * kRecordBytes + row / kRecordRows * (kSlabs * kRecordBytes);
  }
  [[nodiscard]] __device__ const unsigned char* lines(int slab) const {
    return bytes + slab / 2 * kRows * kLineBytes;
  }
};

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

// For a float of any type. It is inlined so often that branches would double the time to compile.
__device__ inline float float_of_bits(std::uint32_t bits, DType type) {
  const int shift = (type == DType::bf16 ? 16 : 0) + (type == DType::e8m0 ? 23 : 0);
  auto value = __uint_as_float(bits << shift);
  asm("{\n\t.reg .pred half;\n\tsetp.ne.s32 half, %2, 0;\n\t@half cvt.f32.f16 %0, %1;\n}"
      : "+f"(value)
      : "h"(static_cast<std::uint16_t>(bits)), "r"(int{type == DType::fp16}));
  return value;
}

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

constexpr std::uint32_t both_halves(std::uint32_t bits) { return bits * 0x10001; }

// One half of a pair, twice. Written so, it becomes a selector on the instruction that reads it.
__device__ inline std::uint32_t spread_half(std::uint32_t pair, int half) {
  const auto halves = reinterpret_cast<const __half2&>(pair);
  const __half2 spread = half == 0 ? __low2half2(halves) : __high2half2(halves);
  return reinterpret_cast<const std::uint32_t&>(spread);
}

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
  __device__ explicit RecordWords(const unsigned char* values)
      : words_(reinterpret_cast<const Packed<std::uint32_t, 4>*>(values)[lane_index()]) {}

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
