#pragma once

#include "cuda/sm90/pipeline.cuh"

// The order of a launch's work, and the counters that tell when a piece may start.
//
// Blocks claim tickets that cover the first pass, GEMM 1, the second pass, then GEMM 2. A piece reads only
// what earlier tickets write, so whatever a block waits for is already in the hands of a running block.
namespace moekit::cuda::sm90 {

__device__ inline unsigned pieces_per_tile(const KernelArguments& arguments) {
  return arguments.weight_tiles[0] + arguments.passes[1].pieces + arguments.weight_tiles[1];
}

// Each block of a pair needs only the rows of its own half of a tile.
template <typename Tile>
__device__ unsigned* own_progress(const KernelArguments& arguments) {
  return arguments.progress + (Tile::kPaired ? cluster_rank() * arguments.tiles.capacity : 0);
}

template <typename Tile>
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

  // Each cluster ends on one ticket past the last piece.
  [[nodiscard]] __device__ unsigned claim() const {
    if (Tile::kPaired && cluster_rank() == 1) return 0;
    return count_around(arguments_.next_ticket, size() + gridDim.x / Tile::kCluster);
  }

  [[nodiscard]] __device__ Work operator[](unsigned ticket) const {
    if (ticket >= size()) return {.gemm = Work::kNone};
    if (Tile::kBulk && arguments_.lag > 0) ticket = interleaved(ticket);
    const unsigned first_half = pass_pieces(0) + token_tiles_ * arguments_.weight_tiles[0];
    const int gemm = ticket < first_half ? 0 : 1;
    ticket -= gemm * first_half;
    const bool is_pass = ticket < pass_pieces(gemm);
    if (is_pass && gemm == 0) return {.is_pass = true, .part = static_cast<int>(ticket)};
    if (!is_pass) ticket -= pass_pieces(gemm);
    unsigned parts = is_pass ? arguments_.passes[1].pieces : arguments_.weight_tiles[gemm];
    int first_part = 0;
    if (Tile::kStriped && gemm == 1 && !is_pass && arguments_.stripe_tiles > 0) {
      first_part = ticket / (token_tiles_ * arguments_.stripe_tiles) * arguments_.stripe_tiles;
      ticket -= first_part * token_tiles_;
      parts = min(parts - first_part, arguments_.stripe_tiles);
    }
    const TilePair pair = nth_tile_pair(ticket, token_tiles_, parts, arguments_.band);
    return {own_rows(tiles_[pair.token_tile]), gemm, is_pass, pair.token_tile, first_part + pair.weight_tile};
  }

 private:
  // Between the first `lag` tiles of GEMM 1 and the end of its whole bands, the GEMMs alternate band by band.
  [[nodiscard]] __device__ unsigned interleaved(unsigned ticket) const {
    const unsigned lead = arguments_.lag * arguments_.weight_tiles[0];
    if (ticket < lead || token_tiles_ <= arguments_.lag) return ticket;
    const unsigned first = arguments_.band * arguments_.weight_tiles[0];
    const unsigned second = arguments_.band * arguments_.weight_tiles[1];
    const unsigned first_half = token_tiles_ * arguments_.weight_tiles[0];
    const unsigned rounds = (token_tiles_ - arguments_.lag) / arguments_.band;
    const unsigned round = min((ticket - lead) / (first + second), rounds);
    // Its number if GEMM 2 had had only its earlier rounds.
    const unsigned own = ticket - round * second;
    const unsigned round_end = round < rounds ? lead + (round + 1) * first : first_half;
    return own < round_end ? own : first_half + round * second + own - round_end;
  }

  [[nodiscard]] static __device__ TokenTile own_rows(TokenTile tile) {
    if constexpr (Tile::kPaired) {
      const int first_rows = min(tile.rows, round_up(ceil_div(tile.rows, 2), token_step(Tile::kFamily)));
      const bool second = cluster_rank() == 1;
      const int rows = second ? tile.rows - first_rows : first_rows;
      // The weights are wanted once if the pair has all of the expert's rows.
      return {tile.expert, tile.first_row + (second ? first_rows : 0), rows,
              tile.expert_rows - tile.rows + rows};
    }
    return tile;
  }

  const KernelArguments& arguments_;
  const TokenTile* tiles_;
  unsigned token_tiles_;
};

// Tells a warp when a GEMM's input is ready for a token tile. Each look covers 32 tiles, so few are needed.
template <typename Tile>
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
      ready_ = __ballot_sync(
          kWholeWarp, own < token_tiles && read_acquiring(own_progress<Tile>(arguments) + own) >= needed);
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

}  // namespace moekit::cuda::sm90
