#pragma once

#include "cuda/formats/thread_rows.cuh"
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

__device__ inline unsigned place_in_word(const std::uint8_t* entry) {
  return reinterpret_cast<std::uintptr_t>(entry) % sizeof(std::uint32_t);
}

// cp.async moves no less than an aligned word. This fills it up to the end of the entry, and with zeros from
// there.
__device__ inline void copy_entry(std::uint32_t& word, const std::uint8_t* entry, unsigned bytes) {
  const unsigned before = place_in_word(entry);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&word)),
               "l"(entry - before), "r"(before + bytes)
               : "memory");
}

// The scales of a thread's weight rows, 32 inputs at a time. The four lanes that share those rows each follow
// one of them, through a ring in shared memory: ptxas would wait for a load into a register at the next
// branch.
template <typename Codec, int kGroups, int kThreads>
class RunningScales {
  static constexpr int kRingLength = 4 * kGroups;

 public:
  static constexpr bool kInTensor = Codec::kScaling == Scaling::groups;

  struct Ring {
    std::uint32_t scales[kRingLength][kThreads];
    std::uint32_t zero_points[kRingLength][kThreads];
  };

  // `row` has the one group of rows that own_group() names.
  __device__ RunningScales(const Gemm& gemm, const ThreadRows<1>& row, int expert, Ring& ring) : ring_(ring) {
    if constexpr (kInTensor) {
      const Matrices& matrices = *row.matrices[0];
      const ScaleGrid& grid = gemm.up.grid;
      const unsigned columns = grid.columns;
      const unsigned column = grid.column_offset / columns;
      const std::int64_t first = row.first_scale(gemm, expert, 0, lane_index() % 2) +
                                 matrices.scales.index(0, 0, static_cast<int>(column));
      type_ = gemm.up.scale_type;
      bytes_ = size_of(type_);
      scales_ = static_cast<const std::uint8_t*>(matrices.scales.data) + first * bytes_;
      zero_points_ = static_cast<const std::uint8_t*>(matrices.zero_points.data) + first;
      has_zero_points_ = Codec::kBits == 4 && gemm.up.zero_points.data != nullptr;
      column_stride_ = static_cast<std::uint32_t>(matrices.scales.column_stride);
      units_per_group_ = columns / kUnitDepth;
      units_left_ = units_per_group_ - (grid.column_offset - column * columns) / kUnitDepth;
      last_ = (gemm.depth - 1 + grid.column_offset) / columns - column;
#pragma unroll 1
      for (unsigned index = 0; index < kAhead; ++index) fetch(index);
    }
  }

  // Call before expanding the first unit.
  __device__ void start(const Codec (&codecs)[kGroups]) {
    if constexpr (kInline) inline_scale_ = inline_scale(codecs, 0);
    if constexpr (kInTensor) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) terms_[i / 2][i % 2] = Codec::kPlainTerm;
      fetch(kAhead);
      if (has_terms()) read_terms();
    }
  }

  // Call before expanding each later unit. Returns whether the sums must be rescaled before it is added.
  __device__ bool advance(const Codec (&codecs)[kGroups], int first_step) {
    if constexpr (kInline) {
      const float old_scale = inline_scale_;
      inline_scale_ = inline_scale(codecs, first_step);
      find_ratio(old_scale, inline_scale_);
    }
    if constexpr (kInTensor) {
      if (--units_left_ > 0 || index_ == last_) return false;
      units_left_ = units_per_group_;
      ++index_;
      fetch(index_ + kAhead);
      if (has_terms()) read_terms();
      if (folds()) return false;
      wait_for_copies<kAhead>();
      find_ratio(read_scale(index_ - 1), read_scale(index_));
    }
    return kInTensor || kInline;
  }

  [[nodiscard]] __device__ const RowTerms& terms(int group) const { return terms_[group]; }

  template <int kCount>
  __device__ void rescale(float (&sums)[kGroups][kCount]) const {
    scale_rows(sums, [&](int group, int upper) { return of_row(ratio_, group, upper); });
  }

  // Call after the last unit.
  template <int kCount>
  __device__ void finish(float (&sums)[kGroups][kCount]) {
    if constexpr (kInline) ratio_ = unit_of(inline_scale_);
    if constexpr (kInTensor) {
      wait_for_copies<0>();
      ratio_ = folds() ? kMxFactor : unit_of(read_scale(index_));
    }
    if constexpr (kInTensor || kInline) rescale(sums);
  }

  static __device__ int own_group() { return lane_index() / 2 % kGroups; }

 private:
  static constexpr bool kInline = Codec::kScaling == Scaling::inline_blocks;
  static constexpr bool kFoldsPowers = requires { Codec::term_for_exponent(0U); };
  static constexpr int kUnitDepth = 32;
  // The ring also holds the current group and the one before.
  static constexpr int kAhead = kRingLength - 2;

  template <typename Value>
  static __device__ Value of_row(Value own, int group, int upper) {
    return __shfl_sync(kWholeWarp, own, 2 * group + upper, 4);
  }

  static __device__ float inline_scale(const Codec (&codecs)[kGroups], int step) {
    const int upper = lane_index() % 2;
    return own_group() == 0 ? codecs[0].scale(step, upper) : codecs[kGroups - 1].scale(step, upper);
  }

  [[nodiscard]] __device__ std::uint32_t read_entry(const std::uint32_t (&words)[kRingLength][kThreads],
                                                    const std::uint8_t* first, unsigned index,
                                                    unsigned bytes) const {
    return words[index % kRingLength][threadIdx.x % kThreads] >>
           place_in_word(first + std::size_t{index} * column_stride_ * bytes) * 8;
  }

  __device__ void fetch(unsigned index) const {
    if (index <= last_) {
      const unsigned offset = index * column_stride_;
      const unsigned place = index % kRingLength;
      copy_entry(ring_.scales[place][threadIdx.x % kThreads], scales_ + std::uint64_t{offset} * bytes_,
                 bytes_);
      if (has_zero_points_)
        copy_entry(ring_.zero_points[place][threadIdx.x % kThreads], zero_points_ + offset, 1);
    }
    commit_copies();
  }

  [[nodiscard]] __device__ bool folds() const { return kFoldsPowers && type_ == DType::e8m0; }
  [[nodiscard]] __device__ bool has_terms() const { return has_zero_points_ || folds(); }

  __device__ void read_terms() {
    wait_for_copies<kAhead>();
    std::uint32_t term = 0;
    if constexpr (kFoldsPowers) {
      term = Codec::term_for_exponent(read_entry(ring_.scales, scales_, index_, 1));
    } else {
      term = read_entry(ring_.zero_points, zero_points_, index_, 1);
    }
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) terms_[i / 2][i % 2] = of_row(term, i / 2, i % 2);
  }

  [[nodiscard]] __device__ float read_scale(unsigned index) const {
    return float_of_bits(read_entry(ring_.scales, scales_, index, bytes_), type_);
  }

  [[nodiscard]] __device__ float unit_of(float scale) const {
    return no_smaller_than(scale, largest_ * kLeastShare);
  }

  __device__ void find_ratio(float old_scale, float new_scale) {
    const float old_unit = unit_of(old_scale);
    largest_ = fmaxf(largest_, fabsf(old_scale));
    // A unit is zero only if all before it were.
    ratio_ = __fdividef(old_unit, no_smaller_than(new_scale, fmaxf(largest_ * kLeastShare, 0x1p-126F)));
  }

  Ring& ring_;
  const std::uint8_t* scales_ = nullptr;
  const std::uint8_t* zero_points_ = nullptr;
  std::uint32_t column_stride_ = 0;
  DType type_ = DType::fp32;
  unsigned bytes_ = 0;
  bool has_zero_points_ = false;
  unsigned units_per_group_ = 0;
  unsigned units_left_ = 0;
  // Of the current group, and of the row's last.
  unsigned index_ = 0;
  unsigned last_ = 0;
  float inline_scale_ = 0;
  // Of the groups before the current one.
  float largest_ = 0;
  float ratio_ = 1;
  RowTerms terms_[kGroups] = {};
};

// The same for the scales of a token's blocks. Those of zero come with codes of zero.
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
