#pragma once

#include "cuda/formats/fragment.cuh"

namespace moekit::cuda {

// Expands a word of E2M1 codes to their values times 2^−126 (in fp16, 2^−14), times each row's factor.
// See packed_bit for where the bits lie.
template <typename T>
__device__ void expand_fp4(std::uint32_t word, std::uint32_t lower_factor, std::uint32_t upper_factor,
                           Fragment& fragment) {
  constexpr std::uint32_t kCodeBits = both_halves(0x81C0);
  fragment[0] = word & kCodeBits;
  fragment[1] = word << 3 & kCodeBits;
  fragment[2] = word << 6 & kCodeBits;
  // One multiplication moves two bits up by one place and the sign by six.
  const std::uint32_t last = word >> 5;
  fragment[3] =
      masked_or((last & both_halves(0x0260)) * 0x42, both_halves(0x80C0), last & both_halves(0x0100));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kIsHalf<T>) fragment[i] = (fragment[i] | fragment[i] << 3) & both_halves(0x8E00);
    fragment[i] = multiply_pairs<T>(fragment[i], i % 2 == 0 ? lower_factor : upper_factor);
  }
}

// fp16 lacks the range to hold the scales, so there they always go on the sums.
template <typename T>
class Mxfp4 {
  static constexpr bool kFolded = !kIsHalf<T>;

 public:
  using Type = T;
  static constexpr int kBits = 4;
  static constexpr int kRecordBytes = record_bytes(Format::mxfp4);
  static constexpr Scaling kScaling = kFolded ? Scaling::folded : Scaling::inline_blocks;
  static constexpr float kFactor = kFolded ? kMxFactor : 1;

  template <typename Tile>
  __device__ void read(const Tile& tile, int row, int slab) {
    words_ = RecordWords(tile.template values<kRecordBytes>(row, slab));
    scales_ = reinterpret_cast<const std::uint32_t*>(
        tile.template scales<kRecordBytes>(row, slab))[lane_index() / 4];
  }

  __device__ void expand(int step, const RowTerms& /*terms*/, Fragment& fragment) const {
    if constexpr (kFolded) {
      const std::uint32_t factors = (step < 2 ? scales_ << 7 : scales_ >> 1) & both_halves(0xFF << 7);
      expand_fp4<T>(words_[step], spread_half(factors, 0), spread_half(factors, 1), fragment);
    } else {
      constexpr std::uint32_t kUndo = both_halves(power_of_two<T>(kIsHalf<T> ? 14 : 126));
      expand_fp4<T>(words_[step], kUndo, kUndo, fragment);
    }
  }

  [[nodiscard]] __device__ float scale(int step, int upper) const {
    const std::uint32_t exponent = scales_ >> (2 * upper + step / 2) * 8 & 0xFF;
    return __uint_as_float(exponent << 23) * __uint_as_float((127 - kMxfp4ExponentOffset) << 23);
  }

 private:
  RecordWords words_;
  std::uint32_t scales_;
};

// An E2M1 value times an E4M3 scale has six significant bits, which both 16-bit types hold.
template <typename T>
class Nvfp4 {
  static constexpr int kShift = kIsHalf<T> ? 7 : 8;

 public:
  using Type = T;
  static constexpr int kBits = 4;
  static constexpr int kRecordBytes = record_bytes(Format::nvfp4);
  static constexpr Scaling kScaling = Scaling::folded;
  static constexpr float kFactor = 1 << kShift;

  template <typename Tile>
  __device__ void read(const Tile& tile, int row, int slab) {
    words_ = RecordWords(tile.template values<kRecordBytes>(row, slab));
    scales_ = reinterpret_cast<const uint2*>(tile.template scales<kRecordBytes>(row, slab))[lane_index() / 4];
  }

  __device__ void expand(int step, const RowTerms& /*terms*/, Fragment& fragment) const {
    constexpr std::uint32_t kRebias =
        both_halves(power_of_two<T>((kIsHalf<T> ? 14 : 126) - kShift - kNvfp4Bias));
    constexpr int kMantissaShift = kIsHalf<T> ? 7 : 4;
    // Every other step's factors are made together.
    const auto factor = [&](std::uint32_t bytes) {
      return spread_half((__byte_perm(bytes, 0, 0x4240 + step % 2 * 0x0101) << kMantissaShift) + kRebias,
                         step / 2);
    };
    expand_fp4<T>(words_[step], factor(scales_.x), factor(scales_.y), fragment);
  }

 private:
  RecordWords words_;
  uint2 scales_;
};

}  // namespace moekit::cuda
