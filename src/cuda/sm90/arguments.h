#pragma once

#include <cuda.h>

#include <array>

#include "cuda/gemm_extras.h"
#include "cuda/input_pass.h"
#include "cuda/sm90/shapes.h"
#include "cuda/token_tiles.h"

namespace moekit::cuda::sm90 {

// An Extension of the one GEMM that a launch runs, whose depth then includes these stages.
struct ExtensionStages {
  std::array<CUtensorMap, 2> maps{};
  const void* rows = nullptr;
  int row_bytes = 0;
  int steps = 0;
};

struct KernelArguments {
  // For each GEMM, the weights that each half of a tile loads. Unused for 4-bit weights.
  std::array<std::array<CUtensorMap, 2>, 2> maps{};
  // For bulk tactics, as made by tile_rows_map: each GEMM's input if it is sorted, and GEMM 2's output.
  std::array<CUtensorMap, 2> token_maps{};
  CUtensorMap result_map{};
  std::array<Gemm, 2> gemms{};
  std::array<InputPass, 2> passes{};
  // For each GEMM, the weight tiles of an expert; 0 leaves that GEMM to another launch.
  std::array<int, 2> weight_tiles{};
  Slots slots{};
  TokenTiles tiles{};
  // Whether the experts are narrower than kWideExpert.
  bool thin = false;
  int band = 0;
  // If not 0, GEMM 2 takes turns with GEMM 1, this many token tiles behind it: a multiple of the band.
  int lag = 0;
  // Nearly every expert will have tokens, so blocks can ask for weights before the sort has ended.
  bool prefetches = false;

  // GEMM 2's weight tiles in a stripe, or 0 for no stripes; see Stripes.
  int stripe_tiles = 0;
  unsigned* stripe_progress = nullptr;

  // These counters are zero between launches.
  unsigned* next_ticket = nullptr;
  // Finished pieces of the first pass, then blocks that have ended.
  unsigned* input_progress = nullptr;
  // For each block of a cluster and each token tile, its finished pieces of work. Null if one GEMM runs
  // alone.
  unsigned* progress = nullptr;

  Derivative derivative{};
  ExtensionStages extension{};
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
void launch_fp8_fused(const Launch& launch, DType io_type);
void launch_e4m3(const Launch& launch, DType io_type);
void launch_int8(const Launch& launch, DType io_type);
void launch_int4(const Launch& launch, DType io_type);
void launch_nvfp4(const Launch& launch, DType io_type);
void launch_mxfp4(const Launch& launch, DType io_type);
// For `wide_pair` and transposed weights only.
void launch_derivative(const Launch& launch, DType type);

}  // namespace moekit::cuda::sm90
