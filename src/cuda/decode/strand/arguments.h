#pragma once

#include "cuda/decode/weight_maps.h"
#include "cuda/fast_divisor.h"
#include "cuda/packed_layout.h"

namespace moekit::cuda::decode::strand {

// A strand is 16 whole weight rows, which one slot's input meets. It is loaded a piece at a time: 128 bytes
// of each row. A stage of the ring has a place for a piece for each warp that multiplies.
inline constexpr int kStrandRows = kBoxRows;
inline constexpr int kPlaces = 8;
inline constexpr int kMostStages = 12;
// A lane looks up each.
inline constexpr int kMostSlots = 32;
inline constexpr int kMostBlocks = 256;
// Each of the two mailboxes, through which the blocks pass GEMM 1's results.
inline constexpr int kMailBytes = 128 * 1024;
// Shared memory starts with a part that is the same for all layers.
inline constexpr int kFixedBytes = 8192;

constexpr int piece_bytes(Format format) { return kStrandRows * (128 + 4 * record_scales_per_row(format)); }

// What the warp that multiplies a strand is told about it.
struct alignas(16) StrandNote {
  int input_row;
  int first_result;
  float factor;
  float routing_weight;
};

// What a row needs for each kGroupInputs inputs, if its scales cannot go into the expanded weights.
inline constexpr int kGroupInputs = 128;
constexpr int groups_per_piece(int weight_bits) { return box_depth(weight_bits) / kGroupInputs; }
struct alignas(8) GroupTerms {
  float scale;
  // INT4's zero point, as the codec takes it, or the four exponents of MXFP8.
  std::uint32_t bits;

  [[nodiscard]] MOEKIT_HOST_DEVICE std::uint32_t exponent(int index) const {
    return bits >> 8 * index & 0xFF;
  }
};

// Where something starts in shared memory.
template <typename T>
struct SharedArray {
  int offset = 0;
};

// One of the two GEMMs.
struct Phase {
  // Of a matrix.
  FastDivisor strands{};
  // Of a strand.
  int pieces = 0;
  // The most strands that are multiplied side by side.
  int round_strands = 0;
  // The most stages that are on their way at a time.
  int stages_in_flight = 0;
  // Eight values of an input row, which is padded to whole pieces.
  FastDivisor row_chunks{};
  SharedArray<StrandNote> notes{};
  SharedArray<float> results{};
  // With FP8, one for each piece. Unless the rows of a strand share their scales those are 1, and each row
  // has one more.
  SharedArray<float> weight_scales{};
  SharedArray<float> row_scales{};
  bool has_row_scales = false;
  // With GroupTerms: the groups of a strand, and the inputs that share a scale.
  FastDivisor groups{};
  FastDivisor scale_inputs{};
  SharedArray<GroupTerms> group_terms{};
  // Those of its Gemm.
  int scale_span = 0;
  int depth = 0;
  // Each group's four MXFP8 exponents are one aligned word.
  bool has_exponent_words = false;
  // With fp8_static.
  Strided static_scales{};
};

struct Arguments {
  // See Turnstile.
  unsigned* turnstile = nullptr;
  unsigned* mail = nullptr;
  Slots slots{};
  IdRange identity_ids{};
  int tokens = 0;
  FastDivisor top_k{};
  FastDivisor blocks{};
  // The columns of y that a block writes.
  FastDivisor block_columns{};
  // 1 with a gate, else 0.
  int gates = 0;
  InputFormat input_format = InputFormat::plain;
  // With expanded weights, warps share the strands of a round that has few. That changes the order of the
  // sums.
  bool splits_strands = false;
  // Experts quantise x differently, so each live slot has a copy.
  bool copies_x = false;
  // Of the ring.
  int stages = 0;
  int shared_bytes = 0;
  SharedArray<unsigned char> inputs{};
  SharedArray<float> input_scales{};
  std::array<Phase, 2> phases{};
  // The first reads x, and the second writes y. Without a gate, `gate` repeats `up`.
  std::array<Gemm, 2> gemms{};
  std::array<WeightMaps, 2> maps{};
};

void launch(const Arguments& arguments, void* stream);

}  // namespace moekit::cuda::decode::strand
