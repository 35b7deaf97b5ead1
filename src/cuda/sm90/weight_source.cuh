#pragma once

#include "cuda/packed_layout.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tma.cuh"

// Where a piece's weights lie, and how a stage of them is copied.
namespace moekit::cuda::sm90 {

struct EmptyStage {
  std::uint32_t address;
  Barrier& full;
};

// 16- and 8-bit weights: a TMA box for each line of each half tile.
template <typename Tile>
class BoxSource {
 public:
  __device__ BoxSource(const KernelArguments& arguments, const Work& work)
      : maps_(arguments.maps[work.gemm].data()), expert_(work.tokens.expert) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      first_rows_[half] = arguments.gemms[work.gemm].first_row_of_half(
          work.part * Tile::kSharers + first_consumer() + half / 2, half % 2, kHalfRows);
    }
  }

  __device__ void load(int step, const EmptyStage& stage, std::uint64_t policy) const {
    stage.full.arrive_expecting(Tile::kWeightBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) load_one(step, box, stage, policy);
  }

  // In these two, each box is followed at once by the same rows of the next step.
  __device__ void load_with_next(int step, const EmptyStage& stage, const EmptyStage& next,
                                 std::uint64_t policy) const {
    stage.full.arrive_expecting(Tile::kWeightBytes);
    next.full.arrive_expecting(Tile::kWeightBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      load_one(step, box, stage, policy);
      load_one(step + 1, box, next, policy);
    }
  }

  __device__ void load_and_prefetch_next(int step, const EmptyStage& stage, std::uint64_t policy) const {
    stage.full.arrive_expecting(Tile::kWeightBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      load_one(step, box, stage, policy);
      prefetch_box(map_of(box), corner_of(step + 1, box));
    }
  }

  __device__ void read_from(const std::array<CUtensorMap, 2>& maps) { maps_ = maps.data(); }

  __device__ void prefetch(int step) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) prefetch_box(map_of(box), corner_of(step, box));
  }

 private:
  __device__ void load_one(int step, int box, const EmptyStage& stage, std::uint64_t policy) const {
    const int row =
        box % kLines * Tile::kRows + first_consumer() * Tile::kConsumerRows + box / kLines * kHalfRows;
    const std::uint32_t destination = stage.address + row * kLineBytes;
    if constexpr (Tile::kPaired) {
      load_box_for_both(destination, map_of(box), corner_of(step, box), stage.full, policy);
    } else {
      load_box(destination, map_of(box), corner_of(step, box), stage.full, policy);
    }
  }

  [[nodiscard]] __device__ const CUtensorMap& map_of(int box) const { return maps_[box / kLines % 2]; }

  [[nodiscard]] __device__ int3 corner_of(int step, int box) const {
    const int row = first_rows_[box / kLines];
    const int input = step * Tile::kStageDepth + box % kLines * kLineDepth;
    return Tile::kTransposed ? int3{row, input, expert_} : int3{input, row, expert_};
  }

  static constexpr int kHalfRows = Tile::kConsumerRows / 2;
  static constexpr int kHalves = 2 * Tile::kSharers / Tile::kCluster;
  static constexpr int kLineDepth = kLineBytes * 8 / Tile::kBits;
  static constexpr int kLines = Tile::kStageDepth / kLineDepth;
  static constexpr int kBoxes = kHalves * kLines;

  // Each block of a pair loads one consumer's weights.
  static __device__ int first_consumer() { return Tile::kPaired ? cluster_rank() : 0; }

  const CUtensorMap* maps_;
  int expert_;
  int first_rows_[kHalves];
};

// 4-bit weights: one plain copy for the records of each 32 rows.
template <typename Tile>
class RecordSource {
 public:
  __device__ RecordSource(const KernelArguments& arguments, const Work& work) {
    const Gemm& gemm = arguments.gemms[work.gemm];
    row_bytes_ = ceil_div(gemm.depth, kRecordDepth) * Tile::kRecordBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrices& matrices = gemm.matrices_of_half(half);
      matrices_[half] =
          static_cast<const unsigned char*>(matrices.weight) + work.tokens.expert * matrices.expert_stride;
    }
    // Rows past the edge, which are never stored, repeat the last ones.
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int half = run / Tile::kBlocks;
      const int first_row =
          gemm.first_row_of_half(work.part * Tile::kSharers + half / 2, half % 2, Tile::kConsumerRows / 2);
      record_rows_[run] = min(first_row / kRecordRows + run % Tile::kBlocks, (gemm.width - 1) / kRecordRows);
    }
  }

  __device__ void load(int step, const EmptyStage& stage, std::uint64_t policy) const {
    stage.full.arrive_expecting(kRuns * bytes_of(step));
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      load_bytes(stage.address + run * kRunBytes, address_of(step, run), bytes_of(step), stage.full, policy);
  }

  __device__ void prefetch(int step) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) prefetch_bytes(address_of(step, run), bytes_of(step));
  }

 private:
  [[nodiscard]] __device__ int bytes_of(int step) const {
    return min(kRunBytes, static_cast<int>(row_bytes_) - step * kRunBytes);
  }
  [[nodiscard]] __device__ const void* address_of(int step, int run) const {
    return row_address(matrices_[run / Tile::kBlocks % 2] + step * kRunBytes, record_rows_[run], row_bytes_);
  }

  static constexpr int kRunBytes = Tile::kSlabs * Tile::kRecordBytes;
  static constexpr int kRuns = Tile::kRows / kRecordRows;

  const unsigned char* matrices_[2];
  std::uint32_t record_rows_[kRuns];
  std::uint32_t row_bytes_;
};

template <typename Tile>
using WeightSource = std::conditional_t<Tile::kBits == 4, RecordSource<Tile>, BoxSource<Tile>>;

}  // namespace moekit::cuda::sm90
