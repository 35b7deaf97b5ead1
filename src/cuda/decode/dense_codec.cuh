#pragma once

#include "cuda/formats/fragment.cuh"
#include "cuda/sm80/mma.cuh"

namespace moekit::cuda::decode {

// The codec of weights that need no expanding.
template <typename T>
class Dense {
 public:
  using Type = T;
  static constexpr int kBits = 16;
  static constexpr int kRecordBytes = 0;
  static constexpr Scaling kScaling = Scaling::folded;
  static constexpr float kFactor = 1;

  template <typename Weights>
  __device__ void read(const Weights& weights, int row, int slab) {
    lines_ = shared_address(weights.line(row, slab));
  }

  __device__ void expand(int step, const RowTerms& /*terms*/, Fragment& fragment) const {
    sm80::load_matrices<false>(fragment, lines_ + swizzled(lane_index() % 16, 2 * step + lane_index() / 16));
  }

 private:
  std::uint32_t lines_ = 0;
};

}  // namespace moekit::cuda::decode
