#pragma once

#include "cuda/formats/fragment.cuh"
#include "cuda/gemm.h"

namespace moekit::cuda {

// The rows whose sums a thread holds: two, 8 apart, in each of kGroups groups of 16.
template <int kGroups>
struct ThreadRows {
  const Matrices* matrices[kGroups];
  int lower_row[kGroups];

  // `tile_row(group)` is a group's first row within a tile of two halves of `half_rows`.
  template <typename TileRow>
  __device__ ThreadRows(const Gemm& gemm, int weight_tile, int half_rows, TileRow tile_row) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int half = tile_row(group) / half_rows;
      matrices[group] = &gemm.matrices_of_half(half);
      lower_row[group] = gemm.first_row_of_half(weight_tile, half, half_rows) + tile_row(group) % half_rows +
                         lane_index() / 4;
    }
  }

  // The index of a row's first scale. Rows past the edge, which are never stored, take the last one's.
  [[nodiscard]] __device__ std::int64_t first_scale(const Gemm& gemm, int expert, int group,
                                                    int upper) const {
    const ScaleGrid& grid = matrices[group]->grid;
    const unsigned row = min(lower_row[group] + 8 * upper, gemm.width - 1) + grid.row_offset;
    return matrices[group]->scales.index(expert, grid.rows == 1 ? row : row / grid.rows, 0);
  }
};

// Walks a thread's scales and zero points along the inputs, 32 at a time. Each group's are fetched while
// the one before it is multiplied, and not looked at until they are needed.
template <typename Codec, int kGroups>
class GroupScales {
  static constexpr bool kHasZeroPoints = Codec::kBits == 4;

 public:
  static constexpr int kUnitDepth = 32;

  __device__ GroupScales(const Gemm& gemm, const ThreadRows<kGroups>& rows, int expert)
      : type_(gemm.up.scale_type), units_per_group_(gemm.up.grid.columns / kUnitDepth) {
    const ScaleGrid& grid = gemm.up.grid;
    column_ = grid.column_offset / grid.columns;
    last_column_ = (gemm.depth - 1 + grid.column_offset) / grid.columns;
    skipped_units_ = grid.column_offset % grid.columns / kUnitDepth;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Matrices& matrices = *rows.matrices[group];
      const std::int64_t first = expert * matrices.scales.expert_stride;
      scales_[group] = static_cast<const std::uint8_t*>(matrices.scales.data) + first * size_of(type_);
      zero_points_[group] = matrices.zero_points.data == nullptr
                                ? nullptr
                                : static_cast<const std::uint8_t*>(matrices.zero_points.data) + first;
      column_stride_[group] = static_cast<std::uint32_t>(matrices.scales.column_stride);
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        offsets_[group][upper] = static_cast<std::uint32_t>(rows.first_scale(gemm, 0, group, upper));
        zeros_[group][upper] = next_zeros_[group][upper] = Codec::kPlainTerm;
      }
    }
    fetch();
  }

  // Whether the next unit is the first of a group.
  [[nodiscard]] __device__ bool starts_group() const { return units_left_ == 0; }
  // Those of the next unit.
  [[nodiscard]] __device__ const RowTerms& zeros(int group) const { return zeros_[group]; }
  // That of the last unit.
  [[nodiscard]] __device__ float scale(int group, int upper) const {
    return float_of_bits(scale_bits_[group][upper], type_);
  }

  // Call before expanding a unit.
  __device__ void prepare_unit() {
    if (kHasZeroPoints && starts_group()) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) zeros_[i / 2][i % 2] = next_zeros_[i / 2][i % 2];
    }
  }

  // Call once the sums before that unit have been scaled.
  __device__ void enter_unit() {
    if (starts_group()) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) scale_bits_[i / 2][i % 2] = next_scale_bits_[i / 2][i % 2];
      units_left_ = units_per_group_ - skipped_units_;
      skipped_units_ = 0;
      if (column_++ < last_column_) fetch();
    }
    --units_left_;
  }

 private:
  template <typename Stored>
  __device__ void fetch_from(const std::uint8_t* const (&bases)[kGroups],
                             std::uint32_t (&values)[kGroups][2]) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      values[i / 2][i % 2] = __ldg(reinterpret_cast<const Stored*>(bases[i / 2]) +
                                   (offsets_[i / 2][i % 2] + column_ * column_stride_[i / 2]));
    }
  }

  __device__ void fetch() {
    if (type_ == DType::fp32) {
      fetch_from<std::uint32_t>(scales_, next_scale_bits_);
    } else if (type_ == DType::e8m0) {
      fetch_from<std::uint8_t>(scales_, next_scale_bits_);
    } else {
      fetch_from<std::uint16_t>(scales_, next_scale_bits_);
    }
    if (kHasZeroPoints && zero_points_[0] != nullptr) fetch_from<std::uint8_t>(zero_points_, next_zeros_);
  }

  const std::uint8_t* scales_[kGroups];
  const std::uint8_t* zero_points_[kGroups];
  std::uint32_t column_stride_[kGroups];
  std::uint32_t offsets_[kGroups][2];
  std::uint32_t scale_bits_[kGroups][2] = {};
  std::uint32_t next_scale_bits_[kGroups][2];
  RowTerms zeros_[kGroups] = {};
  RowTerms next_zeros_[kGroups];
  DType type_;
  int units_per_group_;
  int units_left_ = 0;
  int skipped_units_;
  int column_;
  int last_column_;
};

// Stands in for GroupScales where the codec brings its own.
template <int kGroups>
class CodecScales {
 public:
  __device__ CodecScales(const Gemm& /*gemm*/, const ThreadRows<kGroups>& /*rows*/, int /*expert*/) {}

  [[nodiscard]] __device__ const RowTerms& zeros(int /*group*/) const { return zeros_; }
  [[nodiscard]] __device__ float scale(int group, int upper) const { return scales_[group][upper]; }
  __device__ void prepare_unit() {}

  template <typename Codec>
  __device__ void take(int group, const Codec& codec, int step) {
    scales_[group][0] = codec.scale(step, 0);
    scales_[group][1] = codec.scale(step, 1);
  }

 private:
  RowTerms zeros_ = {};
  float scales_[kGroups][2] = {};
};

// The scales of a thread's rows, unit by unit, wherever the codec keeps them.
template <typename Codec, int kGroups>
class RowScales {
  static constexpr bool kInTensor = Codec::kScaling == Scaling::groups;

 public:
  __device__ RowScales(const Gemm& gemm, const ThreadRows<kGroups>& rows, int expert)
      : source_(gemm, rows, expert) {}

  // Whether the sums so far must be scaled before the next unit is added.
  [[nodiscard]] __device__ bool changes() const {
    if constexpr (kInTensor) return source_.starts_group();
    return Codec::kScaling == Scaling::inline_blocks;
  }
  [[nodiscard]] __device__ float scale(int group, int upper) const {
    return Codec::kScaling == Scaling::folded ? 1 : source_.scale(group, upper);
  }

  // Expands a unit: two steps of 16 inputs, from `first_step`.
  __device__ void expand(const Codec (&codecs)[kGroups], int first_step, Fragment (&fragments)[kGroups][2]) {
    source_.prepare_unit();
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      codecs[i / 2].expand(first_step + i % 2, source_.zeros(i / 2), fragments[i / 2][i % 2]);
    }
  }

  // Makes `scale` that of the unit just expanded.
  __device__ void enter(const Codec (&codecs)[kGroups], int first_step) {
    if constexpr (kInTensor) source_.enter_unit();
    if constexpr (Codec::kScaling == Scaling::inline_blocks) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) source_.take(group, codecs[group], first_step);
    }
  }

 private:
  std::conditional_t<kInTensor, GroupScales<Codec, kGroups>, CodecScales<kGroups>> source_;
};

}  // namespace moekit::cuda
