#pragma once

#include "cuda/formats/thread_rows.cuh"

namespace moekit::cuda::sm80 {

// The scales and zero points of a thread's weight rows, for one span of inputs after another. A span is 128
// inputs where no scale changes within them, and otherwise 32. These are for codecs that bring their own.
template <typename Codec, typename Tile>
class SpanScales {
 public:
  __device__ SpanScales(const Gemm& /*gemm*/, int /*expert*/, int /*weight_tile*/) {}

  [[nodiscard]] __device__ int span() const { return Codec::kScaling == Scaling::folded ? kInputBlock : 32; }
  [[nodiscard]] __device__ std::uint32_t term(int /*group*/, int /*upper*/) const { return 0; }
  [[nodiscard]] __device__ float scale(const Codec& codec, int step, int /*group*/, int upper) const {
    if constexpr (Codec::kScaling == Scaling::inline_blocks) return codec.scale(step, upper);
    return 1;
  }
  __device__ void advance() {}
};

// Scales in a tensor. The four lanes that share rows each follow one of them, a span ahead of its use.
template <typename Codec, typename Tile>
requires(Codec::kScaling == Scaling::groups) class SpanScales<Codec, Tile> {
 public:
  __device__ SpanScales(const Gemm& gemm, int expert, int weight_tile) : gemm_(gemm) {
    const ThreadRows<1> row(gemm, weight_tile, Tile::kRows / 2, [](int /*group*/) {
      return Tile::first_row(lane_index() / 2 % Tile::kRowGroups);
    });
    const ScaleGrid& grid = gemm.up.grid;
    const Matrices& matrices = *row.matrices[0];
    const std::int64_t first = row.first_scale(gemm, expert, 0, lane_index() % 2) +
                               matrices.scales.index(0, 0, grid.column_offset / grid.columns);
    scale_ = static_cast<const std::uint8_t*>(matrices.scales.data) + first * size_of(gemm.up.scale_type);
    zero_point_ = static_cast<const std::uint8_t*>(matrices.zero_points.data) + first;
    column_stride_ = static_cast<std::uint32_t>(matrices.scales.column_stride);
    group_end_ = grid.columns - grid.column_offset % grid.columns;
    const bool whole_blocks = group_end_ >= gemm.depth || (group_end_ | grid.columns) % kInputBlock == 0;
    span_ = whole_blocks ? kInputBlock : 32;
    fetch();
  }

  [[nodiscard]] __device__ int span() const { return span_; }
  [[nodiscard]] __device__ std::uint32_t term(int group, int upper) const {
    return kHasZeroPoints ? of_row(term_, group, upper) : Codec::kPlainTerm;
  }
  [[nodiscard]] __device__ float scale(const Codec& /*codec*/, int /*step*/, int group, int upper) const {
    return of_row(float_of_bits(byte_ | half_ | word_, gemm_.up.scale_type), group, upper);
  }

  __device__ void advance() {
    input_ += span_;
    if (input_ == group_end_ && input_ < gemm_.depth) {
      group_end_ += gemm_.up.grid.columns;
      scale_ += std::uint64_t{column_stride_} * size_of(gemm_.up.scale_type);
      zero_point_ += column_stride_;
    }
    fetch();
  }

 private:
  static constexpr bool kHasZeroPoints = Codec::kBits == 4;

  template <typename Value>
  static __device__ Value of_row(Value own, int group, int upper) {
    return __shfl_sync(kWholeWarp, own, 2 * group + upper, 4);
  }

  // Loads that shared a register would wait for each other.
  __device__ void fetch() {
    const int size = size_of(gemm_.up.scale_type);
    if (size == 1) byte_ = __ldg(scale_);
    if (size == 2) half_ = __ldg(reinterpret_cast<const std::uint16_t*>(scale_));
    if (size == 4) word_ = __ldg(reinterpret_cast<const std::uint32_t*>(scale_));
    if (kHasZeroPoints && gemm_.up.zero_points.data != nullptr) term_ = __ldg(zero_point_);
  }

  const Gemm& gemm_;
  const std::uint8_t* scale_;
  const std::uint8_t* zero_point_;
  std::uint32_t column_stride_;
  std::uint32_t byte_ = 0;
  std::uint32_t half_ = 0;
  std::uint32_t word_ = 0;
  std::uint32_t term_ = Codec::kPlainTerm;
  int input_ = 0;
  int group_end_;
  int span_;
};

}  // namespace moekit::cuda::sm80
