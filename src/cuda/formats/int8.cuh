#pragma once

#include "cuda/formats/fragment.cuh"

namespace moekit::cuda {

template <typename T>
class Int8 {
 public:
  using Type = T;
  static constexpr int kBits = 8;
  static constexpr int kRecordBytes = 0;
  static constexpr Scaling kScaling = Scaling::groups;
  static constexpr float kFactor = 1;
  static constexpr std::uint32_t kPlainTerm = 0;

  template <typename Tile>
  __device__ void read(const Tile& tile, int row, int slab) {
    rows_ = {tile.lines(slab), row, slab};
  }

  __device__ void expand(int step, const RowTerms& /*terms*/, Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = expand_pair<0>(rows_.pair(step, i), kPlainTerm);
  }

  // bf16's mantissa holds seven bits, so the sign bit, worth −128, is subtracted as a number of its own.
  template <int kHalf>
  static __device__ std::uint32_t expand_pair(std::uint32_t word, std::uint32_t /*term*/) {
    const std::uint32_t bytes = __byte_perm(word, 0, 0x4140 + kHalf * 0x0202);
    return subtract_pairs<T>(masked_or(bytes, both_halves(0x7F), kIntegerBase<T>),
                             masked_or(bytes, both_halves(0x80), kIntegerBase<T>));
  }

 private:
  ByteRows rows_;
};

}  // namespace moekit::cuda
