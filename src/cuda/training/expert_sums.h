#pragma once

#include <array>

#include "cuda/training/rows.h"

// Sums over each expert's rows, in a fixed order, on any GPU. An expert without rows gets zeros.
namespace moekit::cuda::training {

// The gradients of one tensor, or of gate's and up's. A part that is not given is skipped.
struct Targets {
  std::array<MutableTensorView, 2> parts{};
  PartOrder order{};

  static Targets of(const MutableTensorView& tensor) {
    return {{tensor}, {.outputs_per_part = static_cast<int>(tensor.shape[1])}};
  }
  [[nodiscard]] bool given() const { return parts[0].given() || parts[1].given(); }
};

// targets[expert, m, n] = Σ left[row, m]·right[row, n]
struct OuterProducts {
  SortedSlots sorted;
  Rows left;
  Rows right;
  Targets targets;
};

// For rows that have vectors.
void sum_outer_products_sm80(const OuterProducts& products, void* stream);
void sum_outer_products_simt(const OuterProducts& products, void* stream);

// targets[expert, m] = Σ rows[row, m], each times its routing weight if `weighs`.
struct ColumnSums {
  SortedSlots sorted;
  Rows rows;
  bool weighs;
  Targets targets;
};

void sum_columns(const ColumnSums& sums, void* stream);

}  // namespace moekit::cuda::training
