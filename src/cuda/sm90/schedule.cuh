#pragma once

#include "cuda/sm90/pipeline.cuh"

// The order of a launch's work, and the counters that tell when a piece may start.
//
// Blocks claim tickets that cover the first pass, GEMM 1, the second pass, then GEMM 2. A piece reads only
// what earlier tickets write, so whatever a block waits for is already in the hands of a running block.
namespace moekit::cuda::sm90 {

class Schedule {
 public:
  __device__ Schedule(const KernelArguments& arguments, const TokenTiles& tiles)
      : arguments_(arguments), tiles_(tiles.tiles), token_tiles_(*tiles.count) {}

  [[nodiscard]] __device__ unsigned size() const {
    return arguments_.passes[0].pieces + token_tiles_ * pieces_per_tile(arguments_);
  }
  [[nodiscard]] __device__ unsigned pass_pieces(int gemm) const {
    return arguments_.passes[gemm].pieces * (gemm == 0 ? 1 : token_tiles_);
  }
  static __device__ unsigned pieces_per_tile(const KernelArguments& arguments) {
    return arguments.weight_tiles[0] + arguments.passes[1].pieces + arguments.weight_tiles[1];
  }

  // Each block ends on one ticket past the last piece.
  [[nodiscard]] __device__ unsigned claim() const {
    return count_around(arguments_.next_ticket, size() + gridDim.x);
  }

  [[nodiscard]] __device__ Work operator[](unsigned ticket) const {
    if (ticket >= size()) return {.gemm = Work::kNone};
    const unsigned first_half = pass_pieces(0) + token_tiles_ * arguments_.weight_tiles[0];
    const int gemm = ticket < first_half ? 0 : 1;
    ticket -= gemm * first_half;
    const bool is_pass = ticket < pass_pieces(gemm);
    if (is_pass && gemm == 0) return {.is_pass = true, .part = static_cast<int>(ticket)};
    const TilePair pair =
        nth_tile_pair(is_pass ? ticket : ticket - pass_pieces(gemm), token_tiles_,
                      is_pass ? arguments_.passes[1].pieces : arguments_.weight_tiles[gemm], arguments_.band);
    return {tiles_[pair.token_tile], gemm, is_pass, pair.token_tile, pair.weight_tile};
  }

 private:
  const KernelArguments& arguments_;
  const TokenTile* tiles_;
  unsigned token_tiles_;
};

// Tells a warp when a GEMM's input is ready for a token tile. Each look covers 32 tiles, so few are needed.
class InputWatcher {
 public:
  __device__ void wait_for(const KernelArguments& arguments, const Work& work, int token_tiles) {
    if (work.gemm == 0) {
      if (!first_pass_done_ && arguments.passes[0].pieces > 0) {
        wait_for_count(arguments.input_progress, arguments.passes[0].pieces);
      }
      first_pass_done_ = true;
      return;
    }
    const unsigned needed = arguments.weight_tiles[0] + arguments.passes[1].pieces;
    while (arguments.progress != nullptr && !seen_ready(work.token_tile)) {
      first_ = work.token_tile;
      const int own = first_ + threadIdx.x % kWarpSize;
      ready_ =
          __ballot_sync(kWholeWarp, own < token_tiles && read_acquiring(arguments.progress + own) >= needed);
    }
    __syncwarp();
  }

 private:
  [[nodiscard]] __device__ bool seen_ready(int tile) const {
    return tile >= first_ && tile - first_ < kWarpSize && (ready_ >> (tile - first_) & 1) != 0;
  }

  bool first_pass_done_ = false;
  int first_ = 0;
  unsigned ready_ = 0;
};

// One thread reports finished work to the other blocks, so that no consumer waits for a memory fence.
// Pieces that nothing waits for count too, so that the last one returns each counter to zero.
template <typename Tile>
__device__ void report_progress(const KernelArguments& arguments, SharedState<Tile>& shared) {
  const unsigned input_pieces = arguments.passes[0].pieces;
  shared.for_each_work([&](const Work& work, const RingCursor<kQueueLength>& place) {
    shared.stored[place.slot].wait(place.parity);
    if (arguments.progress != nullptr) {
      if (work.gemm == 0 || work.is_pass) release_writes();
      if (work.gemm == 0 && work.is_pass) {
        count_around(arguments.input_progress, input_pieces + gridDim.x);
      } else {
        count_around(arguments.progress + work.token_tile, Schedule::pieces_per_tile(arguments));
      }
    }
    shared.retired[place.slot].arrive();
  });
  if (input_pieces == 0) return;
  wait_for_count(arguments.input_progress, input_pieces);
  count_around(arguments.input_progress, input_pieces + gridDim.x);
}

}  // namespace moekit::cuda::sm90
