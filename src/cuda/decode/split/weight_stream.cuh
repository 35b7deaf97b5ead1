#pragma once

#include "cuda/decode/load_records.cuh"
#include "cuda/decode/split/runs.cuh"
#include "cuda/formats/fragment.cuh"

// Copies a warp's weights into a ring of its own.
namespace moekit::cuda::decode::split {

template <typename Codec>
inline constexpr int kStageDepth = stage_depth(Codec::kBits);

// The weights of one stage, as the codecs read them. 16- and 8-bit ones lie in swizzled lines, [line][row].
// Of 4-bit ones come the values, [half][slab], and then the scales in the same order.
template <typename Codec>
struct Stage {
  static constexpr int kSlabs = kStageDepth<Codec> / kRecordDepth;
  static constexpr int kHalfValueBytes = kRecordValueBytes / 2;
  static constexpr int kBytes =
      Codec::kBits == 4 ? kSlabs * Codec::kRecordBytes : kUnitRows * kStageDepth<Codec> * Codec::kBits / 8;

  const unsigned char* bytes;

  template <int kRecordBytes>
  [[nodiscard]] __device__ const unsigned char* values(int row, int slab) const {
    return bytes + (row / kHalfRows * kSlabs + slab) * kHalfValueBytes;
  }
  template <int kRecordBytes>
  [[nodiscard]] __device__ const unsigned char* scales(int row, int slab) const {
    return bytes + kSlabs * kRecordValueBytes +
           (row / kHalfRows * kSlabs + slab) * kHalfScaleBytes<kRecordBytes>;
  }
  [[nodiscard]] __device__ const unsigned char* line(int row, int index) const {
    return bytes + (index * kUnitRows + row) * kLineBytes;
  }
};

// One is multiplied while the next is under way. More would only wait in TMA's queue, and hold up the warp.
inline constexpr int kStages = 2;

template <typename Codec>
struct Ring {
  alignas(Codec::kBits == 4 ? 128 : 1024) unsigned char stages[kStages][Stage<Codec>::kBytes];
};

// Runs ahead of the products, and on from GEMM 1 into GEMM 2, whose weights need nothing but the routing.
template <typename Codec>
class WeightStream {
 public:
  __device__ WeightStream(const Arguments& arguments, Ring<Codec>& ring, sm90::Barrier* full)
      : arguments_(arguments), ring_(ring), full_(full) {}

  // The ring must be empty.
  __device__ void start(const TokenTile* tiles, const Run& first) {
    tiles_ = tiles;
    run_ = first;
    second_.left = 0;
    phase_ = 0;
  }

  __device__ void follow_with(const Run& second) { second_ = second; }

  // Starts to copy one more stage, if any is left and there is room.
  __device__ void fill() {
    if (held_ == kStages) return;
    if (run_.left == 0) {
      if (phase_ == 1 || second_.left == 0) return;
      run_ = second_;
      phase_ = 1;
    }
    const Phase& phase = arguments_.phases[phase_];
    if (sm90::is_elected())
      copy(phase, arguments_.maps[phase_], tiles_[run_.tile].expert, (read_.slot + held_) % kStages);
    ++held_;
    run_.advance(phase);
  }

  // Waits for the oldest stage.
  __device__ Stage<Codec> take() const {
    full_[read_.slot].wait(read_.parity);
    return {ring_.stages[read_.slot]};
  }

  __device__ void release() {
    __syncwarp();
    read_.advance();
    --held_;
  }

  __device__ void drain() {
#pragma unroll 1
    while (held_ > 0) {
      take();
      release();
    }
  }

 private:
  // What lies outside a matrix arrives as zeros.
  __device__ void copy(const Phase& phase, const WeightMaps& maps, int expert, unsigned slot) {
    using Layout = Stage<Codec>;
    constexpr int kRecordBytes = Codec::kRecordBytes;
    const Layout stage{ring_.stages[slot]};
    sm90::Barrier& full = full_[slot];
    full.arrive_expecting(Layout::kBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = phase.first_row(run_.part, half);
      if constexpr (Codec::kBits == 4) {
        const int slab = run_.stage * Layout::kSlabs;
        load_records(stage.template values<kRecordBytes>(half * kHalfRows, 0), maps.values[half], row, slab,
                     expert, full, sm90::evict_first_policy());
        // The record's other half has its scales in the same burst of memory, so these are left in L2.
        if constexpr (kRecordBytes > kRecordValueBytes) {
          load_records(stage.template scales<kRecordBytes>(half * kHalfRows, 0), maps.scales[half], row, slab,
                       expert, full, sm90::evict_normal_policy());
        }
      } else {
#pragma unroll
        for (int line = 0; line < 2; ++line) {
          sm90::load_box(shared_address(stage.line(half * kHalfRows, line)), maps.values[half],
                         int3{(2 * run_.stage + line) * kStageDepth<Codec> / 2, row, expert}, full,
                         sm90::evict_first_policy());
        }
      }
    }
  }

  const Arguments& arguments_;
  Ring<Codec>& ring_;
  sm90::Barrier* full_;
  const TokenTile* tiles_ = nullptr;
  Run run_{};
  Run second_{};
  int phase_ = 0;
  int held_ = 0;
  sm90::RingCursor<kStages> read_;
};

}  // namespace moekit::cuda::decode::split
