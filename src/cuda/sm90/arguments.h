#pragma once

#include <cuda.h>

#include <array>

#include "cuda/gemm.h"
#include "cuda/sm90/shapes.h"
#include "cuda/token_tiles.h"

namespace moekit::cuda::sm90 {

struct KernelArguments {
  // For each GEMM, the weights that each half of a tile loads.
  std::array<std::array<CUtensorMap, 2>, 2> maps{};
  std::array<Gemm, 2> gemms{};
  // For each GEMM, the weight tiles of an expert; 0 leaves that GEMM to another launch.
  std::array<int, 2> weight_tiles{};
  Slots slots{};
  TokenTiles tiles{};
  int band = 0;
  // These are zero between launches.
  unsigned* next_ticket = nullptr;
  // For each token tile, its finished pieces of work. Null if one GEMM runs alone.
  unsigned* progress = nullptr;
};

struct KernelVariant {
  DType type;
  bool transposed;
};

// Each tactic is compiled in a file of its own.
template <int kTactic>
void launch(const KernelVariant& variant, const KernelArguments& arguments, int blocks, void* stream);

}  // namespace moekit::cuda::sm90
