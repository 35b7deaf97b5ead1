#pragma once

#include <cstddef>

#include "moekit/spec.h"

namespace moekit::cuda {

inline constexpr int kMostStripes = 32;
inline constexpr unsigned kStripeDone = 1U << 16;

// GEMM 2 can take its outputs in stripes of columns, each over all experts. The combine then runs beside it,
// and sums each stripe while that is still in L2, so that the experts' rows never reach memory.
struct Stripes {
  // 0 for no stripes.
  int columns = 0;
  // For each stripe but the last, a count that the sort clears. It is kStripeDone once the stripe is stored.
  unsigned* progress = nullptr;
};

// The width of a stripe for this many sorted rows, or 0 if stripes would gain nothing.
int stripe_columns(const LayerSpec& spec, double rows, std::size_t l2_bytes);

}  // namespace moekit::cuda
