#include "cuda/input_pass.cuh"
#include "cuda/launch.h"

namespace moekit::cuda {
namespace {

constexpr int kWarps = 8;

struct PassArguments {
  InputPass pass;
  Slots slots;
  TokenTiles tiles;
};

// A block for each piece.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    pass_kernel(const __grid_constant__ PassArguments arguments) {
  const InputPass& pass = arguments.pass;
  wait_for_previous_kernel();
  TokenTile tile{};
  if (pass.rows == InputRow::sorted) {
    if (blockIdx.x / pass.pieces >= *arguments.tiles.count) return;
    tile = arguments.tiles.tiles[blockIdx.x / pass.pieces];
  }
  InputPassWarp(pass, arguments.slots, tile)
      .run(blockIdx.x % pass.pieces * kWarps + threadIdx.x / kWarpSize, pass.pieces * kWarps);
}

}  // namespace

void run_input_pass(const InputPass& pass, const Slots& slots, const TokenTiles& tiles, void* stream) {
  if (pass.source == nullptr) return;
  const std::int64_t blocks =
      std::int64_t{pass.pieces} * (pass.rows == InputRow::sorted ? tiles.capacity : 1);
  launch_chained(pass_kernel, {blocks, kWarps * kWarpSize}, PassArguments{pass, slots, tiles}, stream);
}

}  // namespace moekit::cuda
