#pragma once

#include <array>
#include <string_view>

namespace moekit::cuda::sm90 {

// The sizes that make a tactic out of the one kernel in kernel.cuh.
struct Shape {
  std::string_view name;
  // Blocks of 64 weight rows that one consumer warpgroup multiplies.
  int blocks;
  int consumers;
  // Consumers take whole tiles in turn, so that one stores while the other multiplies. Otherwise they
  // share a tile's tokens and split its weight rows.
  bool take_turns;
  // The most tokens in a tile.
  int tokens;
  // Lines of 128 bytes of each row in one stage of the ring.
  int slabs;
  int stages;
  // Up to this many slots, each block sorts them itself, which saves a launch.
  int own_sort_slots;
  // Token tiles that meet each weight tile together; see nth_tile_pair.
  int band;

  [[nodiscard]] constexpr int half_rows() const { return blocks * 32; }
  [[nodiscard]] constexpr int weight_rows() const { return blocks * 64 * (take_turns ? 1 : consumers); }
};

enum Tactic : int { kStreamNarrow, kStream, kPingPong, kWide };

// clang-format off
inline constexpr std::array kShapes = {
    //    name             blocks consumers take_turns tokens slabs stages own_sort band
    Shape{"stream_narrow", 1,     2,        true,      16,    2,    10,    256,     1},
    Shape{"stream",        2,     2,        true,      32,    2,    5,     256,     1},
    Shape{"pingpong",      2,     2,        true,      192,   1,    5,     0,       4},
    Shape{"wide",          2,     2,        false,     160,   1,    4,     0,       8},
};
// clang-format on

}  // namespace moekit::cuda::sm90
