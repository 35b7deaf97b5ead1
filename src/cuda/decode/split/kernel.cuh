#pragma once

// The kernel for a few tokens, whose time is that of reading the weights, and of getting started.
//
// Every warp streams its own equal part of those and multiplies it with mma.sync, so no warp waits for
// another until its part of a GEMM is done. Warps that split a unit then add their sums in a fixed order.

#include "cuda/block_sort.cuh"
#include "cuda/counters.cuh"
#include "cuda/decode/split/products.cuh"
#include "cuda/launch.h"

namespace moekit::cuda::decode::split {

template <typename Codec, int kWarps>
struct SharedState {
  struct Warp {
    typename ScaleStream<Codec>::Staged scales;
    // Its sums of a unit that an earlier warp began.
    Packed<float, 4> partial[2][kWarpSize];
    sm90::Barrier full[kStages];
  };
  // A lone token needs no sort: each of its live slots is a tile. Each warp lists them, and so waits for no
  // other.
  struct LoneToken {
    TokenTile tiles[kWarpSize];
    int slots[kWarpSize];
  };

  Ring<Codec> rings[kWarps];
  Inputs inputs;
  Warp warps[kWarps];
  union {
    BlockSort<kMostSlots> sort;
    LoneToken lone[kWarps];
  };
  unsigned launch;
  int absent_block;
};

__device__ inline void write_releasing(unsigned* flag, unsigned value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// One warp's way through a launch.
template <typename Codec, int kWarps>
class Worker {
 public:
  using Shared = SharedState<Codec, kWarps>;

  // The shuffle tells the compiler that a warp agrees on its number.
  __device__ Worker(const Arguments& arguments, Shared& shared)
      : arguments_(arguments),
        shared_(shared),
        warp_(__shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0)),
        weights_(arguments, shared.rings[warp_], shared.warps[warp_].full) {}

  // A block does its share of GEMM 1, then of GEMM 2. If it needs the share of a block that has yet to start,
  // as it may on a GPU that others use too, it does that share itself. Both then write the same bits.
  __device__ void run() {
    prepare();
    // Most often each slot is a tile, so there is no need to wait with this.
    tile_count_ = arguments_.slots.count;
    Task task = task_of(0, blockIdx.x);
    pin(task.run);
    wait_for_previous_kernel();
    find_tiles();
    if (tile_count_ != arguments_.slots.count) task = task_of(0, blockIdx.x);

    Task second{};
#pragma unroll 1
    for (int index = 0, block = blockIdx.x;;) {
      const Phase& phase = arguments_.phases[index];
      const InputLoader<Codec, kWarps> inputs(arguments_, phase, tiles_, task.share, warp_, shared_.inputs);
      if (index == 0) {
        weights_.start(tiles_.tiles, task.run);
        weights_.fill();
        inputs.start();
        second = task_of(1, blockIdx.x);
        weights_.follow_with(second.run);
        if (is_reporter()) shared_.launch = earlier_launches_ + 1;
      }
      const bool done = multiply(phase, task, inputs.first_tile(), [&] {
        weights_.fill();
        if (index == 1) {
          if (!wait_for_first_gemm(inputs.first_tile(), inputs.end_tile())) return false;
          inputs.start();
        }
        inputs.finish();
        return true;
      });
      if (index == 0) {
        __syncthreads();
        if (is_reporter()) write_releasing(arguments_.finished + block, shared_.launch);
        task = second;
      } else if (done) {
        return;
      } else {
        weights_.drain();
        block = __shfl_sync(kWholeWarp, shared_.absent_block, 0);
        task = task_of(0, block);
      }
      index ^= 1;
    }
  }

 private:
  struct Task {
    Share share;
    Run run;
  };

  static __device__ bool is_reporter() { return threadIdx.x == kWarps * kWarpSize - 1; }

  static __device__ void pin(Run& run) {
    asm volatile("" : "+r"(run.tile), "+r"(run.part), "+r"(run.stage), "+r"(run.left));
  }

  [[nodiscard]] __device__ Task task_of(int index, int block) const {
    const Phase& phase = arguments_.phases[index];
    const Share share(arguments_, phase, tile_count_, block);
    return {share, Run::of<kWarps>(phase, share, warp_)};
  }

  // All that needs nothing of the previous kernel. The last launch with these counters has ended, since the
  // combine that follows it lets nothing start sooner.
  __device__ void prepare() {
    if (sm90::is_elected()) {
#pragma unroll
      for (sm90::Barrier& barrier : shared_.warps[warp_].full) barrier.init(1);
      sm90::publish_to_tma();
      if (warp_ < 4) {
        const WeightMaps& maps = arguments_.maps[warp_ / 2];
        sm90::prefetch_map(maps.values[warp_ % 2]);
        if (Codec::kRecordBytes > kRecordValueBytes) sm90::prefetch_map(maps.scales[warp_ % 2]);
      }
    }
    __syncwarp();
    if (is_reporter()) earlier_launches_ = atomicAdd(arguments_.started + blockIdx.x, 1);
  }

  __device__ void find_tiles() {
    const Slots& slots = arguments_.slots;
    if (slots.count > slots.top_k) {
      tiles_ = shared_.sort.run(slots, arguments_.tile_rows);
      tile_count_ = __shfl_sync(kWholeWarp, *tiles_.count, 0);
      return;
    }
    auto& lone = shared_.lone[warp_];
    const int slot = lane_index();
    const int expert = slot < slots.count ? slots.expert_of(slot) : -1;
    const unsigned live = __ballot_sync(kWholeWarp, expert >= 0);
    const int row = __popc(live & ((1U << slot) - 1));
    if (expert >= 0) {
      lone.tiles[row] = {expert, row, 1, 1};
      lone.slots[row] = slot;
    }
    __syncwarp();
    tiles_ = {.tiles = lone.tiles, .slots = lone.slots};
    tile_count_ = __popc(live);
  }

  // Waits for the shares of GEMM 1 that make these tiles, but never for a block that has yet to start.
  // Returns false if there is one, and names it.
  __device__ bool wait_for_first_gemm(int first_tile, int end_tile) {
    const Phase& phase = arguments_.phases[0];
    const unsigned launch = shared_.launch;
    bool absent = false;
#pragma unroll 1
    for (int block = threadIdx.x; block < arguments_.blocks.value(); block += blockDim.x) {
      const Share share(arguments_, phase, tile_count_, block);
      if (share.first >= end_tile * phase.parts.value() ||
          share.first + share.count <= first_tile * phase.parts.value())
        continue;
      const bool started = *static_cast<volatile unsigned*>(arguments_.started + block) == launch;
      while (read_acquiring(arguments_.finished + block) != launch) {
        if (started) continue;
        atomicExch(&shared_.absent_block, block);
        absent = true;
        break;
      }
    }
    return __all_sync(kWholeWarp, __syncthreads_or(absent) == 0);
  }

  // The warps that take the `missing` last stages of this warp's last unit, as bits.
  [[nodiscard]] __device__ unsigned followers_of(const Phase& phase, const Share& share, int missing) const {
    const auto first_stage = [&](int warp) { return share.first_stage<kWarps>(phase, warp); };
    const int other = lane_index();
    return __ballot_sync(kWholeWarp, other > warp_ && other < kWarps &&
                                         first_stage(other + 1) > first_stage(other) &&
                                         first_stage(other) < first_stage(warp_ + 1) + missing);
  }

  __device__ void add_partials(unsigned warps, UnitSums& sums) const {
#pragma unroll 2
    for (; warps != 0; warps &= warps - 1) {
      const auto& partial = shared_.warps[__ffs(static_cast<int>(warps)) - 1].partial;
      const Packed<float, 4> halves[] = {partial[0][lane_index()], partial[1][lane_index()]};
      for_each_sum(sums, [&](float& sum, int half, int, int index) { sum += halves[half].values[index]; });
    }
  }

  // This warp's part of its block's share of a GEMM. `await_inputs` is called once all else is ready, and may
  // call it off. The warps meet again after their last stage.
  template <typename Await>
  __device__ bool multiply(const Phase& phase, const Task& task, int first_tile, Await await_inputs) {
    constexpr int kStageBlocks = kStageDepth<Codec> / kInputBlock;
    const int unit_stages = phase.stages.value();
    const int unit_blocks = ceil_div(static_cast<unsigned>(phase.gemm.depth), kInputBlock);
    auto& own = shared_.warps[warp_];
    Run run = task.run;
    ScaleStream<Codec> scales(phase, tiles_.tiles, run, own.scales);
    scales.fetch();
    Products<Codec> products(phase, shared_.inputs);
    UnitStore<Codec> store(phase);

    for (bool first = true, new_tile = true;; first = false, new_tile = run.next_unit(phase)) {
      const int stages = min(run.left, unit_stages - run.stage);
      const bool stores = run.stage == 0 && stages > 0;
      if (new_tile && stages > 0) {
        products.enter_tile(arguments_, phase, run.tile - first_tile);
        store.enter_tile(arguments_, phase, tiles_, run.tile);
      }
      if (stores) store.enter_unit(phase, run.part);
      const unsigned followers =
          stores && stages < unit_stages ? followers_of(phase, task.share, unit_stages - stages) : 0;
      if (first && !await_inputs()) return false;

      UnitSums sums = {};
#pragma unroll 1
      for (int stage = run.stage; stage < run.stage + stages; ++stage) {
        scales.stage();
        scales.fetch();
        const Stage<Codec> weights = weights_.take();
        weights_.fill();
        const int blocks = kStageBlocks == 1 ? 1 : min(kStageBlocks, unit_blocks - stage * kStageBlocks);
        __builtin_assume(blocks > 0);
#pragma unroll 1
        for (int block = 0; block < blocks; ++block)
          products.add(weights, scales, stage * kStageBlocks + block, block, sums);
        weights_.release();
      }
      run.left -= stages;

      if (!stores) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          own.partial[half][lane_index()] = {{sums[half][0], sums[half][1], sums[half][2], sums[half][3]}};
      }
      if (run.left == 0) {
        __syncthreads();
        add_partials(followers, sums);
      }
      if (stores) store.store(phase, run.part, sums);
      if (run.left == 0) return true;
    }
  }

  const Arguments& arguments_;
  Shared& shared_;
  int warp_;
  WeightStream<Codec> weights_;
  TokenTiles tiles_{};
  int tile_count_ = 0;
  // Only the reporter knows this.
  unsigned earlier_launches_ = 0;
};

template <typename Codec, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    decode_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Worker<Codec, kWarps>(arguments, *reinterpret_cast<SharedState<Codec, kWarps>*>(shared_bytes)).run();
}

template <typename Codec, int kWarps>
void launch(const Arguments& arguments, void* stream) {
  constexpr std::size_t kBytes = sizeof(SharedState<Codec, kWarps>);
  static_assert(kWarps * kWarpSize >= kMostSlots && kBytes <= 227 * 1024);
  launch_chained(decode_kernel<Codec, kWarps>, {arguments.blocks.value(), kWarps * kWarpSize, kBytes},
                 arguments, stream);
}

}  // namespace moekit::cuda::decode::split
