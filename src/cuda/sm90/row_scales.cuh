#pragma once

#include "cuda/formats/running_scales.cuh"
#include "cuda/formats/thread_rows.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tma.cuh"

namespace moekit::cuda::sm90 {

// The scales of a thread's weight rows through one piece, by the codec's Scaling. A unit is half a slab.
//
//   start(), before the first unit;
//   enter(codecs, slab, unit), before expanding a unit. If it returns true, rescale(sums) must be called
//     before that unit is added;
//   expand(codec, block of rows, step, fragment);
//   leave(slab), once the slab is expanded and rescaled;
//   finish(sums).
//
// Unless changes_within_blocks(), pass(odd slab) may stand for all calls of enter and leave within 128
// inputs.
//
// This one is for weights that hold their scales.
template <typename Codec, typename Tile, Scaling kScaling = Codec::kScaling>
struct RowScales {
  __device__ explicit RowScales(const Piece<Tile>& /*piece*/) {}

  __device__ void start() {}
  __device__ bool enter(const Codec (&/*codecs*/)[Tile::kBlocks], unsigned /*slab*/, int /*unit*/) {
    return false;
  }
  __device__ void expand(const Codec& codec, int /*block*/, int step, Fragment& fragment) const {
    codec.expand(step, {}, fragment);
  }
  __device__ void leave(unsigned /*slab*/) {}
  __device__ void pass(unsigned /*slab*/) {}
  [[nodiscard]] __device__ bool changes_within_blocks() const { return false; }
  template <int kCount>
  __device__ void finish(float (&/*sums*/)[Tile::kBlocks][kCount]) {}
};

// The weight row whose scales a lane follows.
template <typename Tile>
struct OwnRow {
  static constexpr int kOfThread = 2 * Tile::kBlocks;

  const Matrices* matrices;
  std::int64_t first_scale;

  __device__ explicit OwnRow(const Piece<Tile>& piece) {
    const ThreadRows<1> row(piece.gemm, piece.weight_tile, Tile::kConsumerRows / 2,
                            [](int /*group*/) { return Piece<Tile>::warp_row(own_group<Tile::kBlocks>()); });
    matrices = row.matrices[0];
    first_scale = row.first_scale(piece.gemm, piece.rows.tile.expert, 0, own_upper());
  }

  // Among a consumer's rows, numbered so that those of a thread are adjacent.
  static __device__ unsigned number() {
    return threadIdx.x % kWarpgroupThreads / 4 * kOfThread + threadIdx.x % kOfThread;
  }
};

// cp.async moves no less than an aligned word. This reads its first `bytes`, through L1.
__device__ inline void copy_part_of_word(std::uint32_t& word, const void* source, unsigned bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(shared_address(&word)),
               "l"(source), "r"(bytes)
               : "memory");
}

// Consumers fetch scales in a tensor themselves, and would start each piece with a wait. Behind the weights,
// even L2 takes microseconds to answer. So a warp brings those of half a tile into L1, if they are few
// enough.
template <typename Tile>
__device__ void prefetch_row_scales(const Gemm& gemm, const Work& work, SharedState<Tile>& shared, int half) {
  constexpr int kHalfRows = Tile::kRows / 2;
  constexpr unsigned kSectorBytes = 32;
  constexpr unsigned kMostForL1 = 8 * 1024 + kSectorBytes;
  constexpr unsigned kMostForL2 = 64 * 1024;
  const int row = gemm.first_row_of_half(work.part, half, kHalfRows);
  if (row >= gemm.width) return;
  const Matrices& matrices = gemm.matrices_of_half(half);
  const std::int64_t first = scale_of_row(matrices, work.tokens.expert, row);
  const std::int64_t last = scale_of_row(matrices, work.tokens.expert, min(row + kHalfRows, gemm.width) - 1);
  unsigned count = last - first + 1;
  if (matrices.scales.column_stride == 1)
    count += static_cast<unsigned>(gemm.depth - 1 + matrices.grid.column_offset) / matrices.grid.columns;
  const auto prefetch = [&](const void* entries, unsigned entry_bytes) {
    const auto* const entry = static_cast<const std::uint8_t*>(entries) + first * entry_bytes;
    const unsigned before = reinterpret_cast<std::uintptr_t>(entry) % kSectorBytes;
    const unsigned bytes = before + min(min(count, kMostForL2) * entry_bytes, kMostForL2);
    if (bytes > kMostForL1) {
      if (is_elected()) prefetch_bytes(entry - before, static_cast<int>(bytes / kChunkBytes * kChunkBytes));
      return;
    }
#pragma unroll 1
    for (unsigned start = 0; start < bytes; start += kWarpSize * kSectorBytes) {
      const unsigned offset = start + lane_index() * kSectorBytes;
      if (offset < bytes) copy_part_of_word(shared.unread, entry - before + offset, 1);
    }
  };
  prefetch(matrices.scales.data, size_of(matrices.scale_type));
  if (Tile::kBits == 4 && matrices.zero_points.data != nullptr) prefetch(matrices.zero_points.data, 1);
}

// Scales borrow the staging buffer, once all warps have stored the last piece from it.
template <typename Buffer, typename Tile>
__device__ Buffer& borrow_staging(const Piece<Tile>& piece) {
  static_assert(sizeof(Buffer) <= Tile::kStagingBytes);
  sync_warpgroup(piece.consumer);
  return reinterpret_cast<Buffer&>(piece.shared.staging[piece.consumer]);
}

template <typename Codec, typename Tile>
class RowScales<Codec, Tile, Scaling::inline_blocks> : public RowScales<Codec, Tile, Scaling::folded> {
 public:
  using RowScales<Codec, Tile, Scaling::folded>::RowScales;

  __device__ bool enter(const Codec (&codecs)[Tile::kBlocks], unsigned /*slab*/, int unit) {
    ratio_ = unit_.enter(own_scale(codecs, 2 * unit));
    return true;
  }
  template <int kCount>
  __device__ void rescale(float (&sums)[Tile::kBlocks][kCount]) const {
    scale_by_own_rows(sums, ratio_);
  }
  template <int kCount>
  __device__ void finish(float (&sums)[Tile::kBlocks][kCount]) const {
    scale_by_own_rows(sums, unit_.value());
  }

 private:
  RunningUnit unit_;
  float ratio_ = 1;
};

}  // namespace moekit::cuda::sm90
