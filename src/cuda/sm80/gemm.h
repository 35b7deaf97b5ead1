#pragma once

#include <array>
#include <string_view>

#include "cuda/block_tiles.h"

namespace moekit::cuda::sm80 {

struct Shape {
  std::string_view name;
  int weight_rows;
  int tokens;
  // Of the block's four warps, how many lie side by side along the tokens.
  int token_warps;
  // Lines of 64 inputs in one stage of the pipeline.
  int slabs;
  int stages;
};

enum Tactic : int { kNarrow, kMedium, kWide };

inline constexpr std::array kShapes = {
    Shape{.name = "narrow", .weight_rows = 64, .tokens = 16, .token_warps = 1, .slabs = 2, .stages = 4},
    Shape{.name = "medium", .weight_rows = 128, .tokens = 64, .token_warps = 1, .slabs = 1, .stages = 4},
    Shape{.name = "wide", .weight_rows = 128, .tokens = 128, .token_warps = 2, .slabs = 1, .stages = 3},
};

// The tactic for experts of about this many rows.
inline Tactic tactic_for(double rows) {
  if (rows <= 8) return kNarrow;
  return rows <= 48 ? kMedium : kWide;
}

// For 16-bit inputs and weights of one type, in any layout but `irregular`. The width is a multiple of 4.
void multiply(int tactic, const BlockGemm& work, void* stream);

}  // namespace moekit::cuda::sm80
