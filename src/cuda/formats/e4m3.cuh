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

  template <typename Tile>
  __device__ void read(const Tile& tile, int row, int slab) {
    rows_ = {tile.lines(slab), row, slab};
  }

  // Moves each byte's exponent to the bottom of T's, then corrects the bias. The NaN code reads as 480.
  __device__ void expand(int step, const ZeroPoints& /*zeros*/, Fragment& fragment) const {
    constexpr int kShift = kIsHalf<T> ? 7 : 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t sign_extended;
      asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(sign_extended) : "r"(rows_.pair(step, i)));
      fragment[i] = multiply_pairs<T>(sign_extended << kShift & both_halves(0x8000 | 0x7F << kShift),
                                      both_halves(power_of_two<T>(kIsHalf<T> ? 8 : 120)));
    }
  }

 private:
  ByteRows rows_;
};

}  // namespace moekit::cuda
