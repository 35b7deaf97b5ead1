#pragma once

#include <cuda.h>

#include <array>

#include "cuda/gemm.h"
#include "cuda/input_pass.h"
#include "cuda/sm90/shapes.h"
#include "cuda/token_tiles.h"

namespace moekit::cuda::sm90 {

struct KernelArguments {
  // For each GEMM, the weights that each half of a tile loads. Unused for 4-bit weights.
  std::array<std::array<CUtensorMap, 2>, 2> maps{};
  std::array<Gemm, 2> gemms{};
  std::array<InputPass, 2> passes{};
  // For each GEMM, the weight tiles of an expert; 0 leaves that GEMM to another launch.
  std::array<int, 2> weight_tiles{};
  Slots slots{};
  TokenTiles tiles{};
  int band = 0;

  // These counters are zero between launches.
  unsigned* next_ticket = nullptr;
  // Finished pieces of the first pass, then blocks that have ended.
  unsigned* input_progress = nullptr;
  // For each token tile, its finished pieces of work. Null if one GEMM runs alone.
  unsigned* progress = nullptr;
};

struct Launch {
  const KernelArguments& arguments;
  int tactic;
  int blocks;
  void* stream;
};

// Each is compiled in a file of its own, for every tactic of its family.
void launch_bf16(const Launch& launch, bool transposed);
void launch_fp16(const Launch& launch, bool transposed);
void launch_fp8(const Launch& launch, DType io_type);
void launch_e4m3(const Launch& launch, DType io_type);
void launch_int8(const Launch& launch, DType io_type);
void launch_int4(const Launch& launch, DType io_type);
void launch_nvfp4(const Launch& launch, DType io_type);
void launch_mxfp4(const Launch& launch, DType io_type, Family family);

}  // namespace moekit::cuda::sm90
