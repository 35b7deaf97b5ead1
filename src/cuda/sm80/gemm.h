#pragma once

#include <array>
#include <string_view>

#include "cuda/block_tiles.h"

namespace moekit::cuda::sm80 {

inline constexpr int kSlabDepth = 64;
// Of a DepthSplit.
inline constexpr int kMostParts = 8;

struct Shape {
  std::string_view name;
  int weight_rows;
  int tokens;
  // Of the block's four warps, how many lie side by side along the tokens. With quantised weights none do, so
  // that each expands rows of its own.
  int token_warps;
  // Lines of 128 bytes of each 16-bit weight row in one stage of the pipeline.
  int slabs;

  [[nodiscard]] constexpr int stage_depth(bool quantized) const {
    return slabs * kSlabDepth * (quantized ? 2 : 1);
  }
};

enum Tactic : int { kNarrow, kMedium, kWide };

inline constexpr std::array kShapes = {
    Shape{.name = "narrow", .weight_rows = 64, .tokens = 16, .token_warps = 1, .slabs = 2},
    Shape{.name = "medium", .weight_rows = 128, .tokens = 64, .token_warps = 1, .slabs = 1},
    Shape{.name = "wide", .weight_rows = 128, .tokens = 128, .token_warps = 2, .slabs = 1},
};

// The tactic for experts of about this many rows.
inline Tactic tactic_for(double rows) {
  if (rows <= 8) return kNarrow;
  return rows <= 48 ? kMedium : kWide;
}

// Both take 16-bit inputs, any layout but `irregular`, and a width that is a multiple of 4.
void multiply_dense(int tactic, const BlockGemm& work, void* stream);
void multiply_quantized(int tactic, const BlockGemm& work, void* stream);

}  // namespace moekit::cuda::sm80
