#pragma once

#include "cuda/decode/split/arguments.h"
#include "cuda/element.cuh"

// How a GEMM is divided: its units evenly among the blocks, and a block's stages evenly among its warps.
namespace moekit::cuda::decode::split {

// The consecutive units that one block multiplies.
struct Share {
  int first = 0;
  int count = 0;

  Share() = default;
  __device__ Share(const Arguments& arguments, const Phase& phase, int tiles, int index) {
    const int units = tiles * phase.parts.value();
    const int least = units / arguments.blocks;
    const int longer = units - least * arguments.blocks.value();
    first = index * least + min(index, longer);
    count = least + (index < longer ? 1 : 0);
  }

  // The first of the share's stages that a warp takes.
  template <int kWarps>
  [[nodiscard]] __device__ int first_stage(const Phase& phase, int warp) const {
    return static_cast<int>(static_cast<unsigned>(count * phase.stages.value()) * warp / kWarps);
  }
};

// A place among the consecutive stages that one warp multiplies.
struct Run {
  int tile;
  int part;
  int stage;
  int left;

  template <int kWarps>
  static __device__ Run of(const Phase& phase, const Share& share, int warp) {
    const int first = share.first_stage<kWarps>(phase, warp);
    const int skipped = first / phase.stages;
    const int unit = share.first + skipped;
    const int tile = unit / phase.parts;
    return {tile, unit - tile * phase.parts.value(), first - skipped * phase.stages.value(),
            share.first_stage<kWarps>(phase, warp + 1) - first};
  }

  // Returns whether the next unit is of another tile.
  __device__ bool next_unit(const Phase& phase) {
    stage = 0;
    if (++part < phase.parts.value()) return false;
    part = 0;
    ++tile;
    return true;
  }

  // Likewise for the next stage.
  __device__ bool advance(const Phase& phase) {
    --left;
    return ++stage == phase.stages.value() && next_unit(phase);
  }
};

}  // namespace moekit::cuda::decode::split
