#pragma once

#include "cuda/formats/fragment.cuh"

namespace moekit::cuda {

// Value less zero point is a small integer. Times its scale it would need rounding, so the sums are scaled.
template <typename T>
class Int4 {
 public:
  using Type = T;
  static constexpr int kBits = 4;
  static constexpr int kRecordBytes = record_bytes(Format::int4);
  static constexpr Scaling kScaling = Scaling::groups;
  static constexpr float kFactor = 1;
  static constexpr std::uint32_t kPlainTerm = 8;

  template <typename Tile>
  __device__ void read(const Tile& tile, int row, int slab) {
    words_ = RecordWords(tile.template values<kRecordBytes>(row, slab));
  }

  __device__ void expand(int step, const RowTerms& zeros, Fragment& fragment) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = subtract_pairs<T>(masked_or(words_[step] >> 4 * i, both_halves(0xF), kIntegerBase<T>),
                                      both_halves(zeros[i % 2]) + kIntegerBase<T>);
    }
  }

 private:
  RecordWords words_;
};

}  // namespace moekit::cuda
