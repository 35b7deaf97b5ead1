#pragma once

#include <cstdint>

#include "layer/host_device.h"
#include "layer/integer.h"
#include "moekit/format.h"

// Packing::cuda: 4-bit weights in the order that tensor-core fragments want them.
//
// A matrix is a grid of records of 32 rows by 64 inputs, with the records of a row adjacent. A record holds,
// for each 16 rows, one 16-byte piece for each lane of a warp: four words, each the lane's eight values of
// one 16×16 fragment. FP4 scales follow the values, so that one copy brings all that a record needs.
namespace moekit::cuda {

inline constexpr int kRecordRows = 32;
inline constexpr int kRecordDepth = 64;
inline constexpr int kRecordValueBytes = kRecordRows * kRecordDepth / 2;

MOEKIT_HOST_DEVICE constexpr int record_scales_per_row(Format format) {
  if (format == Format::mxfp4) return kRecordDepth / 32;
  return format == Format::nvfp4 ? kRecordDepth / 16 : 0;
}

MOEKIT_HOST_DEVICE constexpr int record_bytes(Format format) {
  return kRecordValueBytes + kRecordRows * record_scales_per_row(format);
}

// Where one weight lies in its matrix.
struct PackedPlace {
  std::int64_t word_offset;
  std::int64_t scale_offset;
  // The fragment's register that it goes to, and the half of that register.
  int pair;
  int half;

  MOEKIT_HOST_DEVICE PackedPlace(Format format, int depth, int row, int input)
      : pair(row / 8 % 2 + input / 8 % 2 * 2), half(input % 2) {
    const std::int64_t record =
        (std::int64_t{row / kRecordRows} * ceil_div(depth, kRecordDepth) + input / kRecordDepth) *
        record_bytes(format);
    const int row_group = row % kRecordRows / 16;
    const int lane = row % 8 * 4 + input % 8 / 2;
    const int scales = record_scales_per_row(format);
    word_offset = record + (row_group * 32 + lane) * 16 + input % kRecordDepth / 16 * 4;
    // A lane's two rows have their scales side by side.
    scale_offset = record + kRecordValueBytes + ((row_group * 8 + row % 8) * 2 + row / 8 % 2) * scales +
                   input % kRecordDepth * scales / kRecordDepth;
  }
};

// The bit of a word that holds bit `bit` of a weight's code. INT4 nibbles stay whole. FP4 bits are spread
// so that few shifts bring a pair to the sign, the two lowest exponent bits and the top mantissa bit of
// two bf16 values.
MOEKIT_HOST_DEVICE constexpr int packed_bit(Format format, int pair, int half, int bit) {
  if (format == Format::int4) return 16 * half + 4 * pair + bit;
  if (pair < 3) return 16 * half + (bit == 3 ? 15 : 6 + bit) - 3 * pair;
  return 16 * half + 10 + bit + bit / 2;
}

// An FP4 code in those bits is its value times 2^−126, so the stored scales carry 2^126. To leave room for
// that, they are also divided by 2^kShift, and the sums are multiplied by it.
//
// An MXFP4 scale is stored as the bf16 exponent field of that factor.
inline constexpr int kMxfp4Shift = 48;
inline constexpr int kMxfp4ExponentOffset = 126 - kMxfp4Shift;
// An NVFP4 scale is stored without sign or subnormals, as 2^(byte / 8 − 10)·(1 + byte % 8 / 8).
inline constexpr int kNvfp4Bias = 10;

}  // namespace moekit::cuda
