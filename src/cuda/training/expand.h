#pragma once

#include <array>

#include "cuda/training/rows.h"

namespace moekit::cuda::training {

// Copies the matrices of some experts, of any format and layout, to where a GEMM of plain weights can read
// them. Experts without rows are skipped.
struct Expansion {
  SortedSlots sorted;
  std::array<Matrices, 2> parts;
  PartOrder order;
  Format format;
  int inputs;
  // The layout of the parts is `rows` or `records`.
  bool regular;
  int first_expert;
  // [experts, outputs, inputs], contiguous.
  MutableTensorView result;
  // Receives the token tiles of these experts, which it numbers from 0.
  TokenTiles tiles;
};

void expand(const Expansion& expansion, void* stream);

}  // namespace moekit::cuda::training
