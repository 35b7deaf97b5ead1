#pragma once

// The Hopper kernel: one persistent block on each multiprocessor runs both GEMMs of a layer.
//
// Weights lie on wgmma's M side and tokens on its N side, whose width is chosen for each tile, so an expert
// costs what its tokens need. One warpgroup loads (producers.cuh) into a ring of stages that runs on from
// one piece of work to the next; the others multiply, and store (stores.cuh).

#include "cuda/launch.h"
#include "cuda/sm90/producers.cuh"
#include "cuda/sm90/stores.cuh"

namespace moekit::cuda::sm90 {

// Sums a whole row of stages, at the narrowest width that holds the tile's tokens.
template <typename T, typename Tile, bool kTransposed, int kWidth = 8>
__device__ void multiply_stages(SharedState<Tile>& shared, RingCursor<Tile::kStages>& stage, int steps,
                                int tokens, int consumer, Sums<Tile>& sums) {
  if constexpr (kWidth < Tile::kTokens) {
    if (tokens > kWidth) {
      constexpr int kWider = kWidth == 8 ? 16 : kWidth + 16;
      return multiply_stages<T, Tile, kTransposed, kWider>(shared, stage, steps, tokens, consumer, sums);
    }
  }
  // One instruction covers 16 inputs: 32 bytes of each line or, of transposed weights, 16 lines.
  constexpr int kInputBytes = 32;
  constexpr int kWeightStep = kTransposed ? 16 * kLineBytes : kInputBytes;
  const int own_weights = Tile::kTakeTurns ? 0 : consumer * Tile::kConsumerRows * kLineBytes;
  // With sums shared among the widths, ptxas would copy them inside the loop and serialise the products.
  float own_sums[Tile::kBlocks][kWidth / 2];
  int previous = 0;
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, stage.advance()) {
    const TileDescriptor weights(shared.slab_address(stage.slot, 0) + own_weights);
    const TileDescriptor inputs(shared.slab_address(stage.slot, 0) + Tile::kWeightBytes);
    shared.stage_full[stage.slot].wait(stage.parity);
    begin_products();
#pragma unroll
    for (int part = 0; part < 4 * Tile::kSlabs; ++part) {
      const int slab = part / 4 * Tile::kSlabBytes;
#pragma unroll
      for (int block = 0; block < Tile::kBlocks; ++block) {
        start_product<T, kTransposed>(
            own_sums[block], weights.at(slab + block * kBlockRows * kLineBytes + part % 4 * kWeightStep),
            inputs.at(slab + part % 4 * kInputBytes), part > 0 || step > 0);
      }
    }
    commit_products();
    // The stage before this one has now been read.
    wait_for_products<1>();
    if (step > 0) shared.stage_empty[previous].arrive_once_per_warp();
    previous = stage.slot;
  }
  if constexpr (Tile::kSharers < Tile::kConsumers) {
    shared.turn[(consumer + 1) % Tile::kConsumers].arrive_once_per_warp();
  }
  wait_for_products<0>();
  shared.stage_empty[previous].arrive_once_per_warp();
#pragma unroll
  for (int block = 0; block < Tile::kBlocks; ++block) {
    pin(own_sums[block]);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[block][i] = own_sums[block][i];
  }
}

template <typename T, typename Tile, bool kTransposed>
__device__ void consume(const KernelArguments& arguments, const TokenTiles& tiles, SharedState<Tile>& shared,
                        int consumer) {
  constexpr bool kAlternates = Tile::kSharers < Tile::kConsumers;
  RingCursor<Tile::kStages> stage;
  int turn_parity = consumer == 0 ? 1 : 0;
  shared.for_each_work([&](const Work& work, const RingCursor<kQueueLength>& place) {
    const int steps = Tile::stages_of(arguments.gemms[work.gemm]);
    if (kAlternates && place.slot % Tile::kConsumers != consumer) {
      stage.skip(steps);
    } else {
      // A barrier's parity cannot tell laps apart, so the other consumer must be through its stages first.
      if constexpr (kAlternates) shared.turn[consumer].wait(turn_parity);
      turn_parity ^= 1;
      Sums<Tile> sums;
      multiply_stages<T, Tile, kTransposed>(shared, stage, steps, work.tokens.rows, consumer, sums);
      const ConsumerTile tile{.rows = {arguments.slots, tiles.slots, work.tokens},
                              .weight_tile = work.weight_tile * Tile::kSharers + consumer % Tile::kSharers,
                              .consumer = consumer,
                              .staging = shared.staging[consumer]};
      if (work.gemm == 0) {
        store_activated<T, Tile>(arguments.gemms[0], tile, sums);
      } else {
        store_rounded<T, Tile>(arguments.gemms[1], tile, sums);
      }
    }
    shared.stored[place.slot].arrive_once_per_warp();
  });
}

template <typename T, typename Tile, bool kTransposed>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    layer_kernel(const __grid_constant__ KernelArguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedState<Tile>*>(shared_bytes);

  // Prepare while the previous kernel ends.
  shared.init_barriers();
  if (threadIdx.x < 4) prefetch_map(arguments.maps[threadIdx.x / 2][threadIdx.x % 2]);
  __syncthreads();
  wait_for_previous_kernel();
  TokenTiles tiles = arguments.tiles;
  if constexpr (Tile::kOwnSortSlots > 0) {
    if (tiles.tiles == nullptr) tiles = shared.sort.run(arguments.slots, Tile::kTokens);
  }

  // Split into roles. The shuffle tells the compiler that a warp agrees on its role.
  constexpr bool kNeedsRegisters = Tile::kConsumers > 1 && Tile::kBlocks * Tile::kTokens > 128;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < 4) {
    if constexpr (kNeedsRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (threadIdx.x == 0) {
      load_weights<Tile, kTransposed>(arguments, tiles, shared);
    } else if (threadIdx.x == kWarpSize) {
      report_progress(arguments, shared);
    } else if (warp >= 2) {
      load_tokens(arguments, tiles, shared, threadIdx.x - 2 * kWarpSize);
    }
  } else {
    if constexpr (kNeedsRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<T, Tile, kTransposed>(arguments, tiles, shared, warp / 4 - 1);
  }
}

template <typename T, typename Tile>
auto kernel_for(bool transposed) {
  return transposed ? layer_kernel<T, Tile, true> : layer_kernel<T, Tile, false>;
}

template <int kTactic>
void launch(const KernelVariant& variant, const KernelArguments& arguments, int blocks, void* stream) {
  using Sizes = Tile<kTactic>;
  static_assert(sizeof(SharedState<Sizes>) <= 227 * 1024, "Hopper allows a block no more");
  const auto kernel = variant.type == DType::bf16 ? kernel_for<__nv_bfloat16, Sizes>(variant.transposed)
                                                  : kernel_for<__half, Sizes>(variant.transposed);
  launch_chained(kernel, {blocks, Sizes::kThreads, sizeof(SharedState<Sizes>)}, arguments, stream);
}

}  // namespace moekit::cuda::sm90
