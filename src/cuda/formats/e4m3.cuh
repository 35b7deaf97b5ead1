#pragma once

#include "cuda/formats/fragment.cuh"

namespace moekit::cuda {

// FP8 and MXFP8 weights, without any FP8 instruction.
template <typename T>
class E4m3 {
 public:
  using Type = T;
  static constexpr int kBits = 8;
  static constexpr int kRecordBytes = 0;
  static constexpr Scaling kScaling = Scaling::groups;
  static constexpr float kFactor = 1;
  // A row's term is the factor that corrects the bias of its exponents.
  static constexpr std::uint32_t kPlainTerm = both_halves(power_of_two<T>(kIsHalf<T> ? 8 : 120));

  template <typename Tile>
  __device__ void read(const Tile& tile, int row, int slab) {
    rows_ = {tile.lines(slab), row, slab};
  }

  __device__ void expand(int step, const RowTerms& terms, Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = expand_pair<0>(rows_.pair(step, i), terms[i % 2]);
  }

  // Moves each byte's exponent to the bottom of T's, then corrects the bias. The NaN code reads as 480.
  template <int kHalf>
  static __device__ std::uint32_t expand_pair(std::uint32_t word, std::uint32_t term) {
    constexpr int kShift = kIsHalf<T> ? 7 : 4;
    std::uint32_t sign_extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(word), "n"(0x9180 + kHalf * 0x2222));
    return multiply_pairs<T>(sign_extended << kShift & both_halves(0x8000 | 0x7F << kShift), term);
  }

 private:
  ByteRows rows_;
};

// bf16 has the range to take an MXFP8 scale into a row's term too, less kMxFactor. Past it, that is infinite.
struct FoldedMxfp8 : E4m3<__nv_bfloat16> {
  static constexpr Scaling kScaling = Scaling::exponents;
  static constexpr float kFactor = kMxFactor;

  // For an exponent in each half of a word.
  static __device__ std::uint32_t factors_of(std::uint32_t exponents) {
    return __vminu2(exponents + both_halves(120 - kMxfp4Shift), both_halves(255)) << 7;
  }
};

}  // namespace moekit::cuda
