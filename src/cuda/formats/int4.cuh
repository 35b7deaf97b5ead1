#pragma once

#include "cuda/formats/fragment.cuh"

namespace moekit::cuda {

// Value less zero point is a small integer. Times its scale it would need rounding, so the sums are scaled.
template <typename T>
class Int4 {
  static constexpr int kTopExponent = kIsHalf<T> ? 15 : 127;

 public:
  using Type = T;
  static constexpr int kBits = 4;
  static constexpr int kRecordBytes = record_bytes(Format::int4);
  static constexpr Scaling kScaling = Scaling::groups;
  // T's least subnormal times its greatest power of two is one over this.
  static constexpr float kFactor = kIsHalf<T> ? 512 : 64;
  static constexpr std::uint32_t kPlainTerm = 8;

  template <typename Tile>
  __device__ void read(const Tile& tile, int row, int slab) {
    words_ = RecordWords(tile.template values<kRecordBytes>(row, slab));
  }

  __device__ void expand(int step, const RowTerms& zeros, Fragment& fragment) const {
    expand_less(step, {offset_of(zeros[0]), offset_of(zeros[1])}, fragment);
  }

  // The same in two parts, for those who can do the first once for a group.
  static __device__ std::uint32_t offset_of(std::uint32_t zero) {
    return multiply_pairs<T>(both_halves(zero), both_halves(0x8000 | power_of_two<T>(kTopExponent)));
  }

  // As a T, any byte counts least subnormals. So either nibble of a low byte needs no shift.
  __device__ void expand_less(int step, const RowTerms& offsets, Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int shift = i % 2 * 4;
      fragment[i] = fma_pairs<T>(words_[step] >> i / 2 * 8 & both_halves(0xF << shift),
                                 both_halves(power_of_two<T>(kTopExponent - shift)), offsets[i % 2]);
    }
  }

 private:
  RecordWords words_;
};

}  // namespace moekit::cuda
