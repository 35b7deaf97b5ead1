#pragma once

#include "cuda/decode/split/weight_stream.cuh"

// The scales and zero points that weights do not carry with them. TMA cannot take tensors of any strides, so
// each lane fetches those of one row into registers, a stage ahead, and then lays them out for the warp.
namespace moekit::cuda::decode::split {

inline constexpr int kGroupDepth = 32;
inline constexpr int kBlockGroups = kInputBlock / kGroupDepth;

// Of a lane's four rows.
struct GroupOfRows {
  Packed<float, 4> scales;
  Packed<std::uint32_t, 4> terms;
};

template <typename Codec, bool kInTensor = Codec::kScaling == Scaling::groups>
class ScaleStream {
  static constexpr bool kHasZeroPoints = Codec::kBits == 4;
  static constexpr int kGroups = kStageDepth<Codec> / kGroupDepth;

 public:
  // For each 32 inputs, and each lane / 4.
  struct Staged {
    Packed<float, 4> scales[kGroups][8];
    Packed<std::uint32_t, 4> zeros[kHasZeroPoints ? kGroups : 1][8];
  };

  __device__ ScaleStream(const Phase& phase, const TokenTile* tiles, const Run& run, Staged& staged)
      : phase_(phase),
        tiles_(tiles),
        staged_(staged),
        run_(run),
        type_(phase.gemm.up.scale_type),
        has_zeros_(kHasZeroPoints && phase.gemm.up.zero_points.data != nullptr),
        group_step_((phase.gemm.up.grid.columns | phase.gemm.up.grid.column_offset) % kInputBlock == 0 ? 0
                                                                                                       : 1) {}

  // Starts to fetch those of the next stage, if there is one.
  __device__ void fetch() {
    if (run_.left == 0) return;
    if (new_tile_) enter_tile();
    const int row = phase_.first_row(run_.part, own_half()) + lane_index() % kHalfRows;
    const std::uint32_t first = (min(row, phase_.gemm.width - 1) + row_offset_) / grid_rows_ * row_stride_;
    const auto fetch_from = [&]<typename Stored>(const Stored* entries, std::uint32_t(&results)[kGroups]) {
      for_each_group([&](int group) {
        const int input = min(run_.stage * kStageDepth<Codec> + group * kGroupDepth, phase_.gemm.depth - 1);
        const int column = (input + phase_.gemm.up.grid.column_offset) / phase_.scale_columns;
        results[group] = __ldg(entries + (first + column * column_stride_));
      });
    };
    if (type_ == DType::fp32) {
      fetch_from(reinterpret_cast<const std::uint32_t*>(scales_), bits_);
    } else if (!kHasZeroPoints && type_ == DType::e8m0) {
      fetch_from(scales_, bits_);
    } else {
      fetch_from(reinterpret_cast<const std::uint16_t*>(scales_), bits_);
    }
    if (has_zeros_) fetch_from(zero_points_, zeros_);
    new_tile_ = run_.advance(phase_);
  }

  // Lays out what was fetched last.
  __device__ void stage() const {
    const int lane = lane_index();
    for_each_group([&](int group) {
      staged_.scales[group][lane % 8].values[lane / 8] = float_of_bits(bits_[group], type_);
      if constexpr (kHasZeroPoints)
        staged_.zeros[group][lane % 8].values[lane / 8] = has_zeros_ ? zeros_[group] : Codec::kPlainTerm;
    });
    __syncwarp();
  }

  // The `group`-th 32 of the stage's `block`-th 128 inputs.
  [[nodiscard]] __device__ GroupOfRows of_group(int block, int group) const {
    const int index = block * kBlockGroups + group * group_step_;
    GroupOfRows rows{staged_.scales[index][lane_index() / 4], {}};
    if constexpr (kHasZeroPoints) rows.terms = staged_.zeros[index][lane_index() / 4];
    return rows;
  }

 private:
  static __device__ int own_half() { return lane_index() / kHalfRows; }

  __device__ void enter_tile() {
    const int expert = tiles_[run_.tile].expert;
    // Constant memory is slow to give lanes different addresses.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half > own_half()) break;
      const Matrices& matrices = phase_.half(half);
      const std::int64_t first = matrices.scales.index(expert);
      scales_ = static_cast<const std::uint8_t*>(matrices.scales.data) + first * size_of(type_);
      if (has_zeros_) zero_points_ = static_cast<const std::uint8_t*>(matrices.zero_points.data) + first;
      row_stride_ = static_cast<std::uint32_t>(matrices.scales.row_stride);
      column_stride_ = static_cast<std::uint32_t>(matrices.scales.column_stride);
      row_offset_ = matrices.grid.row_offset;
      grid_rows_ = phase_.scale_rows[half];
    }
  }

  template <typename Visit>
  __device__ void for_each_group(Visit visit) const {
#pragma unroll
    for (int group = 0; group < kGroups; group += kBlockGroups) visit(group);
    if (group_step_ == 0) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group % kBlockGroups != 0) visit(group);
    }
  }

  const Phase& phase_;
  const TokenTile* tiles_;
  Staged& staged_;
  Run run_;
  bool new_tile_ = true;
  DType type_;
  bool has_zeros_;
  // 0 if each 128 inputs share a scale. Only the first of their four groups is then staged.
  int group_step_;
  std::uint32_t bits_[kGroups] = {};
  std::uint32_t zeros_[kGroups] = {};
  const std::uint8_t* scales_ = nullptr;
  const std::uint8_t* zero_points_ = nullptr;
  std::uint32_t row_stride_ = 0;
  std::uint32_t column_stride_ = 0;
  int row_offset_ = 0;
  FastDivisor grid_rows_;
};

template <typename Codec>
class ScaleStream<Codec, false> {
 public:
  struct Staged {};

  __device__ ScaleStream(const Phase& /*phase*/, const TokenTile* /*tiles*/, const Run& /*run*/,
                         Staged& /*staged*/) {}

  __device__ void fetch() {}
  __device__ void stage() const {}
  [[nodiscard]] __device__ GroupOfRows of_group(int /*block*/, int /*group*/) const { return {}; }
};

}  // namespace moekit::cuda::decode::split
