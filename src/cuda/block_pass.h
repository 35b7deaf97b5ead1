#pragma once

#include "cuda/input_pass.h"

namespace moekit::cuda {

// Quantises a 16-bit x to FP8, with a scale for each kInputBlock values, for kernels that have no pass of
// their own. There is none if `pass` has no source.
struct BlockPass {
  InputPass pass{};
  std::int64_t values_stride = 0;
  // If given, a token is written to the sorted rows of its `top_k` slots, and not to its own.
  const int* positions = nullptr;
  int top_k = 1;

  static constexpr int kThreadValues = 16;

  [[nodiscard]] std::int64_t blocks(int threads) const {
    return ceil_div(std::int64_t{pass.row_count} * ceil_div(pass.depth, kInputBlock),
                    threads * kThreadValues / kInputBlock);
  }
};

}  // namespace moekit::cuda
