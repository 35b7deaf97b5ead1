#pragma once

// The Hopper kernel: one persistent block on each multiprocessor runs both GEMMs of a layer, and any passes
// that quantise their inputs.
//
// Weights lie on wgmma's M side and tokens on its N side, whose width is chosen for each tile, so an expert
// costs what its tokens need. One warpgroup loads into a ring of stages that runs on from one piece of work
// to the next. Two others multiply (*_math.cuh) and store (stores.cuh).

#include "cuda/input_pass.cuh"
#include "cuda/launch.h"
#include "cuda/sm90/reporter.cuh"
#include "cuda/sm90/stores.cuh"
#include "cuda/sm90/token_loader.cuh"
#include "cuda/sm90/weight_loader.cuh"

namespace moekit::cuda::sm90 {

// Multiplies at the narrowest width that holds the tile's tokens.
template <typename Tile, int kWidth = least_width(Tile::kFamily, Tile::kTokens), typename... State>
__device__ __forceinline__ void multiply_piece(const Piece<Tile>& piece, Sums<Tile>& sums,
                                               const State&... state) {
  if constexpr (kWidth < Tile::kTokens) {
    if (piece.rows.tile.rows > kWidth)
      return multiply_piece < Tile, kWidth == 8 ? 16 : kWidth + 16 > (piece, sums, state...);
  }
  // With sums shared among the widths, ptxas would copy them inside the loop and serialise the products.
  // And it keeps a register that may be read unset reserved throughout the kernel, so all start as zeros.
  Sums<Tile, kWidth> own_sums = {};
  Tile::template multiply<kWidth>(piece, own_sums, state...);
#pragma unroll
  for (int block = 0; block < Tile::kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i) sums[block][i] = i < kWidth / 2 ? own_sums[block][i] : 0;
  }
}

__device__ __forceinline__ void run_pass(const KernelArguments& arguments, const Work& work) {
  constexpr int kWarps = kConsumers * kWarpgroupThreads / kWarpSize;
  const InputPass& pass = arguments.passes[work.gemm];
  if (work.gemm == 1) wait_for_count(arguments.progress + work.token_tile, arguments.weight_tiles[0]);
  InputPassWarp(pass, arguments.slots, work.tokens)
      .run(work.part * kWarps + (threadIdx.x - kWarpgroupThreads) / kWarpSize, pass.pieces * kWarps);
}

template <typename Tile>
__device__ __forceinline__ void run_piece(const KernelArguments& arguments, const Piece<Tile>& piece,
                                          int gemm, const RingCursor<kQueueLength>& before) {
  using T = typename Tile::Type;
  if constexpr (Tile::kFused) {
    Sums<Tile> sums = {};
    Tile::multiply(piece, sums);
    if (piece.keeps_stages) return Tile::stage_second(piece, sums);
    // The other consumer may still be reading the largest values of the piece before.
    piece.shared.retired[before.slot].wait(before.parity);
    Tile::store_first(arguments.passes[1], piece, sums);
  } else {
    Sums<Tile> sums;
    if constexpr (expands(Tile::kFamily)) {
      multiply_piece(piece, sums, Tile::start(piece));
    } else {
      multiply_piece(piece, sums);
    }
    Tile::finish(piece, sums);
    if constexpr (Tile::kBulk) sync_consumers();
    if constexpr (requires { Tile::revise_panels(arguments, piece); }) {
      store_sums<T, false>(piece.gemm, piece, sums);
      Tile::revise_panels(arguments, piece);
    } else if (gemm == 0) {
      store_first<T>(arguments.gemms[0], piece, sums);
    } else {
      store_second<T>(arguments.gemms[1], piece, sums);
    }
    if constexpr (Tile::kBulk) publish_to_tma();
  }
}

// ptxas keeps addresses in uniform registers only if it sees that no branch here splits a warp. Hence the
// vote.
template <typename Tile>
__device__ __forceinline__ void consume(const KernelArguments& arguments, const TokenTiles& tiles,
                                        SharedState<Tile>& shared, int consumer) {
  RingCursor<Tile::kStages> stage;
  RingCursor<kConsumers> turn;
  shared.for_each_work([&](const Work& work,
                           const RingCursor<kQueueLength>& place) __attribute__((always_inline)) {
    const Gemm& gemm = arguments.gemms[work.gemm];
    if (Tile::kQuantized && work.is_pass) {
      if constexpr (Tile::kQuantized) run_pass(arguments, work);
    } else if (Tile::kTakeTurns && __any_sync(kWholeWarp, turn.slot != consumer)) {
      stage.skip(Tile::stages_of(gemm));
      turn.advance();
    } else {
      // A barrier's parity cannot tell laps apart, so the other consumer must be through its stages first.
      if constexpr (Tile::kTakeTurns) shared.turn[consumer].wait(turn.parity ^ consumer ^ 1);
      turn.advance();
      const Piece<Tile> piece{shared,
                              stage,
                              gemm,
                              {arguments.slots, tiles.slots, work.tokens},
                              work.part * Tile::kSharers + consumer % Tile::kSharers,
                              consumer,
                              Tile::kFused ? __any_sync(kWholeWarp, work.gemm == 1) != 0 : Tile::kBulk};
      run_piece(arguments, piece, work.gemm, place.previous());
    }
    __syncwarp();
    shared.stored[place.slot].arrive_once_per_warp();
  });
}

template <typename Tile>
__global__ void __launch_bounds__(kThreads, 1)
    layer_kernel(const __grid_constant__ KernelArguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedState<Tile>*>(shared_bytes);

  // Prepare while the previous kernel ends.
  shared.init_barriers();
  if (Tile::kBits > 4 && threadIdx.x < 4 && arguments.weight_tiles[threadIdx.x / 2] > 0)
    prefetch_map(arguments.maps[threadIdx.x / 2][threadIdx.x % 2]);
  if constexpr (Tile::kPaired) {
    sync_cluster();
  } else {
    __syncthreads();
  }
  // The shuffle tells the compiler that a warp agrees on its role.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (arguments.prefetches && warp == 0 && is_elected()) prefetch_by_expert<Tile>(arguments);
  wait_for_previous_kernel();
  TokenTiles tiles = arguments.tiles;
  if constexpr (Tile::kOwnSortSlots > 0) {
    constexpr int kSorters = Tile::kOwnSortSlots / kWarpSize;
    if (tiles.tiles == nullptr) {
      if (warp >= kSorters && is_elected())
        prefetch_by_slot<Tile>(arguments, warp - kSorters, kThreads / kWarpSize - kSorters);
      __syncwarp();
      tiles = shared.sort.run(arguments.slots, Tile::kTokens);
    }
  }

  // Split into roles.
  if (warp < 4) {
    if constexpr (Tile::kTakesAllRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == 0) {
      if (is_elected()) load_weights(arguments, tiles, shared);
    } else if (warp == 1) {
      if (is_elected()) report_progress(arguments, shared);
    } else {
      load_tokens(arguments, tiles, shared, threadIdx.x - 2 * kWarpSize);
    }
  } else {
    if constexpr (Tile::kTakesAllRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume(arguments, tiles, shared, warp / 4 - 1);
  }
  // The other block may still be arriving at this one's barriers.
  if constexpr (Tile::kPaired) {
    __syncwarp();
    sync_cluster();
  }
}

template <typename Tile>
void launch_tile(const Launch& launch) {
  static_assert(sizeof(SharedState<Tile>) <= kSharedLimit);
  launch_chained(layer_kernel<Tile>, {launch.blocks, kThreads, sizeof(SharedState<Tile>), Tile::kCluster},
                 launch.arguments, launch.stream);
}

template <typename Math, int kTactic = 0>
void launch_tactic(const Launch& launch) {
  if constexpr (kTactic + 1 < kTacticNames.size()) {
    if (launch.tactic != kTactic) return launch_tactic<Math, kTactic + 1>(launch);
  }
  if constexpr (shape_of(Math::kFamily, kTactic).exists()) launch_tile<Tile<Math, kTactic>>(launch);
}

}  // namespace moekit::cuda::sm90
