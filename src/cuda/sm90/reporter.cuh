#pragma once

#include "cuda/sm90/bulk_store.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/stripes.h"

namespace moekit::cuda::sm90 {

// Tells the combine which stripes this block has left behind. All blocks' counts add up to kStripeDone.
class StripeReporter {
 public:
  // The block has stored all that it claimed before this weight tile of GEMM 2.
  __device__ void reach(const KernelArguments& arguments, int weight_tile) {
    if (arguments.stripe_tiles == 0 || !has_passed(arguments, weight_tile)) return;
    release_writes();
    do {
      atomicAdd(arguments.stripe_progress + stripe_++, blockIdx.x == 0 ? kStripeDone + 1 - gridDim.x : 1);
    } while (has_passed(arguments, weight_tile));
  }

 private:
  [[nodiscard]] __device__ bool has_passed(const KernelArguments& arguments, int weight_tile) const {
    return weight_tile >= (stripe_ + 1) * arguments.stripe_tiles;
  }

  int stripe_ = 0;
};

// One thread reports finished work to the other blocks, so that no consumer waits for a memory fence.
// Pieces that nothing waits for count too, so that the last one returns each counter to zero.
template <typename Tile>
__device__ void report_progress(const KernelArguments& arguments, SharedState<Tile>& shared) {
  const unsigned input_pieces = arguments.passes[0].pieces;
  RingCursor<Tile::kStages> stage;
  StripeReporter stripes;
  shared.for_each_work([&](const Work& work, const RingCursor<kQueueLength>& place) {
    if (Tile::kStriped && work.gemm == 1 && !work.is_pass) stripes.reach(arguments, work.part);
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
  if (Tile::kStriped) stripes.reach(arguments, arguments.weight_tiles[1] - 1);
  if (input_pieces == 0) return;
  wait_for_count(arguments.input_progress, input_pieces);
  count_around(arguments.input_progress, input_pieces + gridDim.x);
}

}  // namespace moekit::cuda::sm90
