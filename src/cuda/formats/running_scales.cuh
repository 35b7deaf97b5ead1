#pragma once

#include "cuda/formats/fragment.cuh"
#include "cuda/sums.cuh"

// Scales that need no second set of sums. The sums are kept in units of the scale of the group that is being
// multiplied, and where that changes they are multiplied by the old scale over the new.
namespace moekit::cuda {

// A scale that is nothing beside the others is raised to a size that is still lost in the sums. Together
// these two leave the sums 2^35 of their range.
inline constexpr float kLeastShare = 0x1p-32F;
inline constexpr float kLeastBlockScale = 0x1p-60F;

// In magnitude. It keeps a NaN.
__device__ inline float no_smaller_than(float value, float least) {
  float magnitude;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(magnitude) : "f"(fabsf(value)), "f"(least));
  return copysignf(magnitude, value);
}

// The unit of one weight row's sums.
class RunningUnit {
 public:
  // Goes on to the next group. Returns the factor that converts the sums so far.
  __device__ float enter(float scale) {
    const float old_unit = unit_;
    unit_ = no_smaller_than(scale, least_);
    least_ = fmaxf(least_, fabsf(scale) * kLeastShare);
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(unit_));
    return old_unit * inverse;
  }
  // A row whose scales are all zero must give zeros.
  [[nodiscard]] __device__ float value() const { return fabsf(unit_) == kLeastNormal ? 0 : unit_; }

 private:
  static constexpr float kLeastNormal = 0x1p-126F;

  float unit_ = 0;
  float least_ = kLeastNormal;
};

// The four lanes that share two rows in each of kGroups groups each follow the scales of one of those rows.
template <int kGroups>
__device__ int own_group() {
  return lane_index() / 2 % kGroups;
}
__device__ inline int own_upper() { return lane_index() % 2; }

template <typename Value>
__device__ Value of_row(Value own, int group, int upper) {
  return __shfl_sync(kWholeWarp, own, 2 * group + upper, 4);
}

template <int kGroups, int kCount>
__device__ void scale_by_own_rows(float (&sums)[kGroups][kCount], float own) {
  scale_rows(sums, [&](int group, int upper) { return of_row(own, group, upper); });
}

// With Scaling::inline_blocks.
template <typename Codec, int kGroups>
__device__ float own_scale(const Codec (&codecs)[kGroups], int step) {
  return own_group<kGroups>() == 0 ? codecs[0].scale(step, own_upper())
                                   : codecs[kGroups - 1].scale(step, own_upper());
}

// The unit for the scales of a token's blocks. Those of zero come with codes of zero.
__device__ inline float unit_of_block(float scale) {
  return no_smaller_than(scale, scale == 0 ? 1 : kLeastBlockScale);
}

// For the layout of both lists, see scales_of_tokens. Each lane divides for two of the 64 tokens at most.
template <int kGroups, int kCount>
__device__ void rescale_tokens(float (&sums)[kGroups][kCount], const float* scales, const float* next,
                               bool last) {
  static_assert(kCount <= kWarpSize);
  const int eighth = min(lane_index() / 4, kCount / 4 - 1);
  const float2 old_pair = scales_of_tokens(scales, eighth);
  const float2 new_pair = last ? float2{1, 1} : scales_of_tokens(next, eighth);
  const float own[] = {__fdividef(unit_of_block(old_pair.x), unit_of_block(new_pair.x)),
                       __fdividef(unit_of_block(old_pair.y), unit_of_block(new_pair.y))};
#pragma unroll
  for (int index = 0; index < kCount; index += 4) {
    const float ratios[] = {__shfl_sync(kWholeWarp, own[0], index + lane_index() % 4),
                            __shfl_sync(kWholeWarp, own[1], index + lane_index() % 4)};
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) sums[i / 4][index + i % 4] *= ratios[i % 2];
  }
}

}  // namespace moekit::cuda
