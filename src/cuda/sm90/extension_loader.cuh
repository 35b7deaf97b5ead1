#pragma once

#include "cuda/sm90/pipeline.cuh"

// An Extension fills a piece's first stages. The consumers take them like any other.
namespace moekit::cuda::sm90 {

template <typename Tile>
__device__ int extension_steps(const KernelArguments& arguments) {
  return Tile::kFamily == Family::dense ? arguments.extension.steps : 0;
}

template <typename Tile>
__device__ void load_extension_rows(const KernelArguments& arguments, const TokenTile& tile,
                                    SharedState<Tile>& shared, RingCursor<Tile::kStages>& stage, int thread) {
  const ExtensionStages& extension = arguments.extension;
  const int chunk = thread % kLineChunks;
#pragma unroll 1
  for (int step = 0; step < extension_steps<Tile>(arguments); ++step, stage.advance()) {
    shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
#pragma unroll 1
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int offset = (step * Tile::kSlabs + slab) * kLineBytes + chunk * kChunkBytes;
      const bool present = offset < extension.row_bytes;
      const auto* source = static_cast<const unsigned char*>(extension.rows) + (present ? offset : 0);
#pragma unroll 2
      for (int line = thread / kLineChunks; line < tile.rows; line += kTokenLoaders / kLineChunks) {
        copy_chunk(shared.tokens_address(stage.slot) + slab * Tile::kSlabBytes + swizzled(line, chunk),
                   row_address(source, tile.first_row + line, extension.row_bytes), present);
      }
    }
    shared.stage_full[stage.slot].arrive_after_copies();
  }
}

}  // namespace moekit::cuda::sm90
