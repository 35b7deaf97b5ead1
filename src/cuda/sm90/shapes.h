#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moekit::cuda::sm90 {

enum Tactic : int { kStreamNarrow, kStream, kMedium, kWide };
inline constexpr std::array<std::string_view, 4> kTacticNames = {"stream_narrow", "stream", "medium", "wide"};

// How the products are computed, which decides how many sums fit in the registers.
enum class Family : std::uint8_t {
  // 16-bit weights, read by wgmma from shared memory.
  dense,
  // FP8 weights and inputs. Each 128 inputs are summed apart, then scaled and added in fp32.
  fp8,
  // Weights are expanded in registers, scales and all.
  expanded,
  // Weights are expanded in registers. Each group is summed apart, then scaled and added.
  expanded_groups,
};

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

  [[nodiscard]] constexpr bool exists() const { return blocks > 0; }
  [[nodiscard]] constexpr int half_rows() const { return blocks * 32; }
  [[nodiscard]] constexpr int weight_rows() const { return blocks * (take_turns ? 64 : 128); }
  // Up to this many slots, each block sorts them itself, which saves a launch.
  [[nodiscard]] constexpr int own_sort_slots() const { return tokens <= 32 ? 256 : 0; }
};

constexpr Shape shape_of(Family family, int tactic) {
  // clang-format off
  constexpr std::array<std::array<Shape, kTacticNames.size()>, 4> kShapes = {{
      // stream_narrow         stream                medium                wide
      {{{1, true,  16, 2, 1}, {2, true,  32, 2, 1}, {2, true,  160, 1, 4}, {2, false, 160, 1, 8}}},  // dense
      {{{1, true,  16, 2, 1}, {2, true,  32, 2, 1}, {2, true,  112, 1, 4}, {2, false, 112, 1, 8}}},  // fp8
      {{{1, false, 16, 4, 1}, {2, false, 32, 2, 1}, {},                    {2, false, 160, 1, 8}}},  // expanded
      {{{1, false, 16, 4, 1}, {2, false, 32, 2, 1}, {2, false, 64,  2, 8}, {}}},                     // groups
  }};
  // clang-format on
  return kShapes.at(static_cast<std::size_t>(family)).at(tactic);
}

}  // namespace moekit::cuda::sm90
