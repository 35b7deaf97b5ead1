#pragma once

#include "cuda/sm90/bulk_store.cuh"
#include "cuda/sm90/schedule.cuh"

namespace moekit::cuda::sm90 {

// One thread reports finished work to the other blocks, so that no consumer waits for a memory fence.
// Pieces that nothing waits for count too, so that the last one returns each counter to zero.
template <typename Tile>
__device__ void report_progress(const KernelArguments& arguments, SharedState<Tile>& shared) {
  const unsigned input_pieces = arguments.passes[0].pieces;
  RingCursor<Tile::kStages> stage;
  shared.for_each_work([&](const Work& work, const RingCursor<kQueueLength>& place) {
    shared.stored[place.slot].wait(place.parity);
    if constexpr (Tile::kBulk) {
      stage.skip(Tile::stages_of(arguments.gemms[work.gemm]));
      if (Tile::keeps_stages(work.gemm)) send_panels(arguments, shared, work, stage.slot);
    }
    if (arguments.progress != nullptr) {
      if (work.gemm == 0 || work.is_pass) release_writes();
      if (work.gemm == 0 && work.is_pass) {
        count_around(arguments.input_progress, input_pieces + gridDim.x);
      } else {
        count_around(own_progress<Tile>(arguments) + work.token_tile, pieces_per_tile(arguments));
      }
    }
    shared.retired[place.slot].arrive();
  });
  if (input_pieces == 0) return;
  wait_for_count(arguments.input_progress, input_pieces);
  count_around(arguments.input_progress, input_pieces + gridDim.x);
}

}  // namespace moekit::cuda::sm90
