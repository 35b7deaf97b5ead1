#pragma once

#include "cuda/sm90/row_scales.cuh"

namespace moekit::cuda::sm90 {

// E8M0 scales that are contiguous along a row. They pass through a ring in aligned chunks, wherever the row
// starts.
template <typename Codec, typename Tile>
class RowScales<Codec, Tile, Scaling::exponents> : public RowScales<Codec, Tile, Scaling::folded> {
  using Row = OwnRow<Tile>;
  static constexpr int kRingChunks = 4;
  static constexpr int kRingBytes = kRingChunks * kChunkBytes;
  using Rings = std::uint8_t[Tile::kConsumerRows][kRingBytes];

 public:
  __device__ explicit RowScales(const Piece<Tile>& piece) : RowScales<Codec, Tile, Scaling::folded>(piece) {
    const Row row(piece);
    const auto* const first = static_cast<const std::uint8_t*>(row.matrices->scales.data) + row.first_scale;
    const int before = static_cast<int>(reinterpret_cast<std::uintptr_t>(first) % kChunkBytes);
    chunk_ = first - before;
    bytes_left_ = before + ceil_div(piece.gemm.depth, kRecordDepth / 2);
    ring_ = borrow_staging<Rings>(piece)[Row::number()];
    place_ = place_of(first);
#pragma unroll
    for (int chunk = 0; chunk < kRingChunks; ++chunk) fetch();
  }

  __device__ void start() {
    wait_for_copies<1>();
    read_slab();
  }

  __device__ bool enter(const Codec (&/*codecs*/)[Tile::kBlocks], unsigned /*slab*/, int unit) {
    if (unit == 0) pass(0);
    return false;
  }

  __device__ void pass(unsigned /*slab*/) {
#pragma unroll
    for (int i = 0; i < Row::kOfThread; ++i) factors_[i] = of_row(next_factors_, i / 2, i % 2);
    read_slab();
  }

  __device__ void expand(const Codec& codec, int block, int step, Fragment& fragment) const {
    codec.expand(step,
                 {spread_half(factors_[2 * block], step / 2), spread_half(factors_[2 * block + 1], step / 2)},
                 fragment);
  }

  // A chunk's worth of scales, from a slab ahead, lie in at most three chunks. The fourth is then in flight.
  __device__ void leave(unsigned slab) {
    if ((slab + 1) % (kChunkBytes / 2) != 0) return;
    fetch();
    wait_for_copies<1>();
  }

  template <int kCount>
  __device__ void finish(float (&/*sums*/)[Tile::kBlocks][kCount]) const {
    wait_for_copies<0>();
  }

 private:
  // Rings are turned against each other, to spread over the banks.
  static __device__ unsigned place_of(const std::uint8_t* scale) {
    return (reinterpret_cast<std::uintptr_t>(scale) + Row::number() / 2 * kChunkBytes) % kRingBytes;
  }

  // Past the row's end it writes zeros, since the weights' zeros there must not meet an infinite factor.
  __device__ void fetch() {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(ring_) +
                                                                                place_of(chunk_)),
                 "l"(chunk_), "r"(max(min(bytes_left_, kChunkBytes), 0))
                 : "memory");
    commit_copies();
    chunk_ += kChunkBytes;
    bytes_left_ -= kChunkBytes;
  }

  __device__ void read_slab() {
    next_factors_ = Codec::factors_of(ring_[place_ % kRingBytes] + (ring_[(place_ + 1) % kRingBytes] << 16));
    place_ += 2;
  }

  const std::uint8_t* chunk_;
  int bytes_left_;
  const std::uint8_t* ring_;
  // Of the next scale to be read.
  unsigned place_;
  // Each holds a slab's two: the own row's for the next slab, and each row's for this one.
  std::uint32_t next_factors_ = 0;
  std::uint32_t factors_[Row::kOfThread] = {};
};

}  // namespace moekit::cuda::sm90
