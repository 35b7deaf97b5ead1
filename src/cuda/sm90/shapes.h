#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moekit::cuda::sm90 {

enum Tactic : int { kStreamNarrow, kStream, kMedium, kWide, kWidePair, kFused, kFusedPair };
inline constexpr std::array<std::string_view, 7> kTacticNames = {
    "stream_narrow", "stream", "medium", "wide", "wide_pair", "fused", "fused_pair"};

// How the products are computed, which decides how many sums fit in the registers.
enum class Family : std::uint8_t {
  // 16-bit weights, read by wgmma from shared memory.
  dense,
  // FP8 weights and inputs. Each 128 inputs are summed apart, then scaled and added in fp32.
  fp8,
  // 4-bit and 8-bit weights, expanded in registers.
  expanded_nibbles,
  expanded_bytes,
  // As fp8, but with the tokens on wgmma's M side, and GEMM 1 quantising its own results.
  fp8_fused,
};

constexpr bool expands(Family family) {
  return family == Family::expanded_nibbles || family == Family::expanded_bytes;
}

// With expanded weights, only tiles up to this size take inputs that have a scale for each block.
inline constexpr int kMostTokensInBlocks = 64;

// The sizes that make a tactic out of the one kernel in kernel.cuh.
struct Shape {
  // Blocks of 64 weight rows that each of the two consumer warpgroups multiplies. 0 if there is no kernel.
  int blocks = 0;
  // Consumers take whole tiles in turn, so that one stores while the other multiplies. Otherwise they
  // share a tile's tokens and split its weight rows.
  bool take_turns = false;
  // The most tokens in a tile.
  int tokens = 0;
  // Lines of 128 bytes of each token in one stage of the ring.
  int slabs = 0;
  // Token tiles that meet each weight tile together; see nth_tile_pair.
  int band = 0;
  // TMA loads GEMM 2's tokens and stores its results.
  bool bulk = false;
  // Two blocks split a token tile of twice the size. Each loads half of the weights, for both.
  bool paired = false;

  [[nodiscard]] constexpr bool exists() const { return blocks > 0; }
  [[nodiscard]] constexpr int half_rows() const { return blocks * 32; }
  [[nodiscard]] constexpr int weight_rows() const { return blocks * (take_turns ? 64 : 128); }
  [[nodiscard]] constexpr int cluster() const { return paired ? 2 : 1; }
  // Otherwise blocks of the combine fit beside its own.
  [[nodiscard]] constexpr bool takes_all_registers() const { return tokens >= 64; }
  // Up to this many slots, each block sorts them itself, which saves a launch.
  [[nodiscard]] constexpr int own_sort_slots() const { return tokens <= 32 ? 256 : 0; }
};

// Large tiles of expanded weights seldom have so few tokens that narrower products would be worth their code.
constexpr int least_width(Family family, int most_tokens) {
  return expands(family) && most_tokens > 32 ? 32 : 8;
}

// An expert's rows are cut into tiles at multiples of this: a smaller difference would save nothing.
constexpr int token_step(Family family) { return family == Family::fp8_fused ? 64 : 16; }

constexpr Shape bulk_shape(int tokens, bool paired) {
  return {.blocks = 2, .tokens = tokens, .slabs = 1, .band = 8, .bulk = true, .paired = paired};
}

// For each family, in the order of Tactic.
// clang-format off
inline constexpr std::array<std::array<Shape, kTacticNames.size()>, 5> kShapes = {{
    // stream_narrow        stream                medium                 wide, and on
    {{{1, true,  16, 2, 1}, {2, true,  32, 2, 1}, {2, true,  160, 1, 4}, bulk_shape(192, false),   // dense
                                                                         bulk_shape(192, true)}},
    {{{1, true,  16, 2, 1}, {2, true,  32, 2, 1}, {2, true,  112, 1, 4}, {2, false, 112, 1, 8}}},  // fp8
    {{{1, false, 16, 4, 1}, {2, false, 32, 2, 1}, {2, false, 64,  2, 8}, {2, false, 160, 1, 8}}},  // nibbles
    {{{1, false, 16, 4, 1}, {2, false, 32, 2, 1}, {2, false, 64,  2, 8}, {2, false, 144, 2, 8}}},  // bytes
    {{{}, {}, {}, {}, {}, bulk_shape(128, false), bulk_shape(128, true)}},                         // fused
}};
// clang-format on

constexpr Shape shape_of(Family family, int tactic) {
  return kShapes.at(static_cast<std::size_t>(family)).at(tactic);
}

}  // namespace moekit::cuda::sm90
