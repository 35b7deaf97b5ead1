#pragma once

#include "cuda/formats/running_scales.cuh"
#include "cuda/formats/thread_rows.cuh"

namespace moekit::cuda::sm80 {

// Scales change only between spans: of 128 inputs or, if they are fine, of 32.
template <bool kFine>
inline constexpr int kSpanDepth = kFine ? 32 : kInputBlock;

// The weight row whose scales a lane fetches.
template <typename Tile>
__device__ ThreadRows<1> own_row(const Gemm& gemm, int weight_tile) {
  return {gemm, weight_tile, Tile::kRows / 2,
          [](int /*group*/) { return Tile::first_row(own_group<Tile::kRowGroups>()); }};
}

// The scales and zero points of a thread's weight rows, for one stage after another. This one is for codecs
// that bring their own.
template <typename Codec, typename Tile>
class SpanScales {
 public:
  __device__ SpanScales(const Gemm& /*gemm*/, int /*expert*/, int /*weight_tile*/, int /*first_input*/) {}

  [[nodiscard]] __device__ bool fine() const { return Codec::kScaling == Scaling::inline_blocks; }
  [[nodiscard]] __device__ bool whole_rows() const { return Codec::kScaling == Scaling::folded; }
  template <bool kFine>
  __device__ void enter_stage() {}
  [[nodiscard]] __device__ std::uint32_t term(int /*span*/, int /*group*/, int /*upper*/) const { return 0; }
  [[nodiscard]] __device__ float scale(const Codec& codec, int span, int /*group*/, int upper) const {
    if constexpr (Codec::kScaling == Scaling::inline_blocks) return codec.scale(span % 2 * 2, upper);
    return 1;
  }
  __device__ void scale_whole_rows(typename Tile::Sums& /*sums*/) const {}
};

// Scales in a tensor, which are fetched a stage ahead of their use.
template <typename Codec, typename Tile>
requires(Codec::kScaling == Scaling::groups) class SpanScales<Codec, Tile> {
 public:
  __device__ SpanScales(const Gemm& gemm, int expert, int weight_tile, int first_input)
      : gemm_(gemm), fetched_(first_input) {
    const ThreadRows<1> row = own_row<Tile>(gemm, weight_tile);
    const ScaleGrid& grid = gemm.up.grid;
    const Matrices& matrices = *row.matrices[0];
    const std::int64_t first = row.first_scale(gemm, expert, 0, own_upper());
    scales_ = static_cast<const std::uint8_t*>(matrices.scales.data) + first * size_of(gemm.up.scale_type);
    zero_points_ = static_cast<const std::uint8_t*>(matrices.zero_points.data) + first;
    stride_ = static_cast<std::uint32_t>(matrices.scales.column_stride);
    const int skipped =
        Tile::kSplits && first_input > 0 ? (first_input + grid.column_offset) / grid.columns : 0;
    index_ = skipped * stride_;
    group_end_ = (skipped + 1) * grid.columns - grid.column_offset;
    fine_ = !whole_rows() && (group_end_ | grid.columns) % kInputBlock != 0;
    if (fine_) {
      fetch<true>();
    } else {
      fetch<false>();
    }
  }

  [[nodiscard]] __device__ bool fine() const { return fine_; }

  // Whether each row has one scale.
  [[nodiscard]] __device__ bool whole_rows() const {
    return gemm_.up.grid.columns - gemm_.up.grid.column_offset >= gemm_.depth;
  }

  template <bool kFine>
  __device__ void enter_stage() {
#pragma unroll
    for (int span = 0; span < kSpans<kFine>; ++span) {
      own_scales_[span] = float_of_bits(next_scales_[span], gemm_.up.scale_type);
      terms_[span] = has_zero_points() ? next_terms_[span] : Codec::kPlainTerm;
    }
    if (kFine || !whole_rows()) fetch<kFine>();
  }

  [[nodiscard]] __device__ std::uint32_t term(int span, int group, int upper) const {
    return kZeroPoints ? of_row(terms_[span], group, upper) : Codec::kPlainTerm;
  }
  [[nodiscard]] __device__ float scale(const Codec& /*codec*/, int span, int group, int upper) const {
    return of_row(own_scales_[span], group, upper);
  }
  __device__ void scale_whole_rows(typename Tile::Sums& sums) const {
    scale_by_own_rows(sums, float_of_bits(next_scales_[0], gemm_.up.scale_type));
  }

 private:
  static constexpr bool kZeroPoints = Codec::kBits == 4;
  template <bool kFine>
  static constexpr int kSpans = Tile::kStageDepth / kSpanDepth<kFine>;

  [[nodiscard]] __device__ bool has_zero_points() const {
    return kZeroPoints && gemm_.up.zero_points.data != nullptr;
  }

  // Spans past the row's end repeat its last group.
  template <bool kFine>
  __device__ void fetch() {
    std::uint32_t indices[kSpans<kFine>];
#pragma unroll
    for (std::uint32_t& index : indices) {
      index = index_;
      fetched_ += kSpanDepth<kFine>;
      const bool ends_group = fetched_ == group_end_ && fetched_ < gemm_.depth;
      group_end_ += ends_group ? gemm_.up.grid.columns : 0;
      index_ += ends_group ? stride_ : 0;
    }
    const auto fetch_from = [&](const auto* entries, std::uint32_t(&results)[kSpans<true>]) {
#pragma unroll
      for (int span = 0; span < kSpans<kFine>; ++span) results[span] = __ldg(entries + indices[span]);
    };
    if (gemm_.up.scale_type == DType::fp32) {
      fetch_from(reinterpret_cast<const std::uint32_t*>(scales_), next_scales_);
    } else if (!kZeroPoints && gemm_.up.scale_type == DType::e8m0) {
      fetch_from(scales_, next_scales_);
    } else {
      fetch_from(reinterpret_cast<const std::uint16_t*>(scales_), next_scales_);
    }
    if (has_zero_points()) fetch_from(zero_points_, next_terms_);
  }

  const Gemm& gemm_;
  const std::uint8_t* scales_;
  const std::uint8_t* zero_points_;
  // Both count entries. The index is that of the next span to be fetched.
  std::uint32_t stride_;
  std::uint32_t index_;
  // Both count inputs.
  int fetched_;
  int group_end_;
  bool fine_;
  std::uint32_t next_scales_[kSpans<true>] = {};
  std::uint32_t next_terms_[kSpans<true>] = {};
  float own_scales_[kSpans<true>] = {};
  std::uint32_t terms_[kSpans<true>] = {};
};

// Powers of two that go into the weights. They too are fetched a stage ahead.
template <typename Codec, typename Tile>
requires(Codec::kScaling == Scaling::exponents) class SpanScales<Codec, Tile> {
 public:
  __device__ SpanScales(const Gemm& gemm, int expert, int weight_tile, int first_input)
      : next_span_(first_input / kSpanDepth<true>), last_span_((gemm.depth - 1) / kSpanDepth<true>) {
    const ThreadRows<1> row = own_row<Tile>(gemm, weight_tile);
    const Strided& scales = row.matrices[0]->scales;
    exponents_ =
        static_cast<const std::uint8_t*>(scales.data) + row.first_scale(gemm, expert, 0, own_upper());
    stride_ = static_cast<std::uint32_t>(scales.column_stride);
    fetch();
  }

  [[nodiscard]] __device__ bool whole_rows() const { return true; }
  template <bool kFine>
  __device__ void enter_stage() {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) terms_[span] = Codec::factors_of(both_halves(next_[span]));
    fetch();
  }
  [[nodiscard]] __device__ std::uint32_t term(int span, int group, int upper) const {
    return of_row(terms_[span], group, upper);
  }
  [[nodiscard]] __device__ float scale(const Codec& /*codec*/, int /*span*/, int /*group*/,
                                       int /*upper*/) const {
    return 1;
  }
  __device__ void scale_whole_rows(typename Tile::Sums& /*sums*/) const {}

 private:
  static constexpr int kSpans = Tile::kStageDepth / kSpanDepth<true>;

  __device__ void fetch() {
#pragma unroll
    for (std::uint32_t& exponent : next_)
      exponent = __ldg(exponents_ + min(next_span_++, last_span_) * stride_);
  }

  const std::uint8_t* exponents_;
  std::uint32_t stride_;
  int next_span_;
  int last_span_;
  std::uint32_t next_[kSpans] = {};
  std::uint32_t terms_[kSpans] = {};
};

}  // namespace moekit::cuda::sm80
