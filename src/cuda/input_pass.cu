#include "cuda/block_sort.cuh"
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
  __shared__ SortOfFewSlots sort;
  wait_for_previous_kernel();
  const bool sorts = arguments.pass.rows == InputRow::sorted && arguments.tiles.tiles == nullptr;
  run_pass_block(arguments.pass, arguments.slots,
                 sorts ? sort.run(arguments.slots, kTileRowStep) : arguments.tiles, blockIdx.x);
}

}  // namespace

void run_input_pass(const InputPass& pass, const Slots& slots, const TokenTiles& tiles, void* stream) {
  if (pass.source == nullptr) return;
  launch_chained(pass_kernel, {pass_blocks(pass, tiles), kWarps * kWarpSize},
                 PassArguments{pass, slots, tiles}, stream);
}

}  // namespace moekit::cuda
