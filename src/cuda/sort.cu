// Each block owns a span of the slots, and each of its warps a segment of that span. Counting the experts of
// every segment tells each warp where its rows start, so it can place them in order without atomics.

#include "cuda/sort.h"

#include <algorithm>

#include "cuda/api.h"
#include "cuda/block_pass.cuh"
#include "cuda/element.cuh"
#include "cuda/launch.h"
#include "cuda/stripes.h"
#include "layer/integer.h"

namespace moekit::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSingleBlockSlots = 1024;
// Up to these sizes each block counts the other spans for itself, which is quicker than another launch.
constexpr int kMostSlotsInOneLaunch = 6144;
constexpr int kMostExpertsInOneLaunch = 2048;
constexpr int kShortestSpan = 512;
// Every block reads every other's counts.
constexpr int kMostBlocks = 64;
// Stays under the 48 KB that need no permission.
constexpr int kMostCursors = 12000;

struct SortArguments {
  Slots slots;
  SortOutputs outputs;
  int* block_counts;  // [blocks, experts], or null if each block counts all slots
  int blocks;         // that sort; any further ones run the pass
  int segments;       // in a block
  int segment_slots;
  BlockPass pass;
};

int block_count(std::int64_t slots) {
  if (slots <= kSingleBlockSlots) return 1;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(slots, kShortestSpan), kMostBlocks));
}

bool takes_one_launch(int experts, std::int64_t slots) {
  return slots <= (experts <= kMostExpertsInOneLaunch ? kMostSlotsInOneLaunch : kSingleBlockSlots);
}

__device__ void count_experts(const Slots& slots, int first, int end, int step, int* counts) {
  constexpr int kInFlight = 8;
  for (; first < end; first += kInFlight * step) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      experts[i] = first + i * step < end ? slots.expert_of(first + i * step) : -1;
    }
#pragma unroll
    for (const int expert : experts) {
      if (expert >= 0) atomicAdd(&counts[expert], 1);
    }
  }
}

// The lanes that hold the same key, which is under `limit`. Quicker than match.any when most keys differ.
__device__ unsigned lanes_with_key(int key, int limit) {
  unsigned lanes = kWholeWarp;
  for (int bit = 1; bit < limit; bit *= 2) {
    const bool set = (key & bit) != 0;
    const unsigned votes = __ballot_sync(kWholeWarp, set);
    lanes &= set ? votes : ~votes;
  }
  return lanes;
}

// Returns the sum over the threads before this one, plus `total`, and adds the block's sum to `total`.
__device__ int2 scan_block(int2 value, int2& total) {
  __shared__ int2 warp_sums[kWarps];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  int2 sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int2 other = {__shfl_up_sync(kWholeWarp, sum.x, distance),
                        __shfl_up_sync(kWholeWarp, sum.y, distance)};
    if (lane >= distance) sum = {sum.x + other.x, sum.y + other.y};
  }
  if (lane == kWarpSize - 1) warp_sums[warp] = sum;
  __syncthreads();
  int2 before{};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    if (other == warp) before = {total.x + sum.x - value.x, total.y + sum.y - value.y};
    total = {total.x + warp_sums[other].x, total.y + warp_sums[other].y};
  }
  __syncthreads();
  return before;
}

// Cuts an expert's rows into tiles of nearly equal size, so that none rereads the weights for a few rows.
__device__ void write_tiles(const SortArguments& arguments, int first_tile, int count, int expert,
                            int first_row, int expert_rows) {
  TokenTile* const tiles = arguments.outputs.rows.tiles + first_tile;
  const int step = arguments.outputs.tile_step;
  int left = expert_rows;
  for (int tile = 0; tile < count; ++tile) {
    const int rows = min(left, round_up(ceil_div(left, count - tile), step));
    if (tile % arguments.blocks == blockIdx.x) tiles[tile] = {expert, first_row, rows, expert_rows};
    first_row += rows;
    left -= rows;
  }
}

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ SortArguments arguments) {
  extern __shared__ int counts[];
  const Slots& slots = arguments.slots;
  const int experts = slots.experts.count;
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) counts[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  const int span = arguments.segments * arguments.segment_slots;
  const int first = blockIdx.x * span;
  count_experts(slots, first + threadIdx.x, min(first + span, slots.count), kThreads, counts);
  __syncthreads();
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    arguments.block_counts[blockIdx.x * experts + expert] = counts[expert];
  }
}

__device__ void place_slots(const SortArguments& arguments) {
  // [segments, experts], then the counts of the earlier and of the later spans, if this block takes them.
  extern __shared__ int cursors[];
  const Slots& slots = arguments.slots;
  const SortOutputs& outputs = arguments.outputs;
  const int experts = slots.experts.count;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int first = (blockIdx.x * arguments.segments + warp) * arguments.segment_slots;
  const int end = warp < arguments.segments ? min(first + arguments.segment_slots, slots.count) : 0;
  int* const own_cursors = cursors + warp * experts;

  // Count each segment's experts.
  const bool counts_all = arguments.block_counts == nullptr && arguments.blocks > 1;
  int* const earlier = cursors + arguments.segments * experts;
  int* const later = earlier + experts;
  for (int i = threadIdx.x; i < (arguments.segments + (counts_all ? 2 : 0)) * experts; i += kThreads)
    cursors[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  if (outputs.stripe_progress != nullptr && blockIdx.x == 0 && threadIdx.x < kMostStripes)
    outputs.stripe_progress[threadIdx.x] = 0;
  count_experts(slots, first + lane, end, kWarpSize, own_cursors);
  if (counts_all) {
    const int span = arguments.segments * arguments.segment_slots;
    count_experts(slots, threadIdx.x, min(blockIdx.x * span, slots.count), kThreads, earlier);
    count_experts(slots, (blockIdx.x + 1) * span + threadIdx.x, slots.count, kThreads, later);
  }
  __syncthreads();

  // Turn the counts into each segment's first row, a thread for each expert.
  int2 total{};  // rows, tiles
  for (int base = 0; base < experts; base += kThreads) {
    const int expert = base + threadIdx.x;
    int rows = 0;
    int rows_in_earlier_blocks = 0;
    if (expert < experts && arguments.block_counts == nullptr) {
      if (counts_all) {
        rows_in_earlier_blocks = earlier[expert];
        rows = earlier[expert] + later[expert];
      }
      for (int segment = 0; segment < arguments.segments; ++segment)
        rows += cursors[segment * experts + expert];
    } else if (expert < experts) {
#pragma unroll 16
      for (int block = 0; block < arguments.blocks; ++block) {
        if (block == blockIdx.x) rows_in_earlier_blocks = rows;
        rows += arguments.block_counts[block * experts + expert];
      }
    }
    const int tiles = outputs.tile_rows == 0 ? 0 : ceil_div(rows, outputs.tile_rows);
    const int2 start = scan_block({rows, tiles}, total);
    if (expert >= experts) continue;
    int row = start.x + rows_in_earlier_blocks;
    for (int segment = 0; segment < arguments.segments; ++segment) {
      const int count = cursors[segment * experts + expert];
      cursors[segment * experts + expert] = row;
      row += count;
    }
    if (outputs.offsets != nullptr && blockIdx.x == 0) outputs.offsets[expert] = start.x;
    write_tiles(arguments, start.y, tiles, expert, start.x, rows);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    if (outputs.offsets != nullptr) outputs.offsets[experts] = total.x;
    if (outputs.tile_rows != 0) *outputs.rows.count = total.y;
  }
  __syncthreads();

  // Place 32 slots at a time.
  int next_expert = first + lane < end ? slots.expert_of(first + lane) : -1;
  for (int slot = first + lane; slot - lane < end; slot += kWarpSize) {
    const int expert = next_expert;
    next_expert = slot + kWarpSize < end ? slots.expert_of(slot + kWarpSize) : -1;
    const unsigned peers = lanes_with_key(expert + 1, experts + 1);
    const int rank = __popc(peers & ((1U << lane) - 1));
    const int row = expert < 0 ? -1 : own_cursors[expert] + rank;
    __syncwarp();
    if (expert >= 0 && rank == 0) own_cursors[expert] += __popc(peers);
    __syncwarp();
    if (row >= 0) outputs.rows.slots[row] = slot;
    if (slot < end) outputs.positions[slot] = row;
    if (slot < end && slot >= total.x) outputs.rows.slots[slot] = -1;
  }
}

// The bound on its registers is for the pass, which needs many threads to keep memory busy.
__global__ void __launch_bounds__(kThreads, 3) place_kernel(const __grid_constant__ SortArguments arguments) {
  if (blockIdx.x < arguments.blocks) return place_slots(arguments);
  wait_for_previous_kernel();
  run_block_pass(arguments.pass, blockIdx.x - arguments.blocks);
}

__global__ void __launch_bounds__(kThreads) block_pass_kernel(const __grid_constant__ BlockPass pass) {
  wait_for_previous_kernel();
  run_block_pass(pass, blockIdx.x);
}

}  // namespace

std::size_t sort_scratch_ints(int experts, std::int64_t slots) {
  return takes_one_launch(experts, slots) ? 0 : static_cast<std::size_t>(block_count(slots)) * experts;
}

void sort_slots(const Slots& slots, const SortOutputs& outputs, int* scratch, void* stream,
                const BlockPass& pass) {
  const int experts = slots.experts.count;
  const int blocks = block_count(slots.count);
  const bool one_launch = takes_one_launch(experts, slots.count);
  const int own_counts = one_launch && blocks > 1 ? 2 : 0;
  const int segments = std::min(kWarps, kMostCursors / experts - own_counts);
  const SortArguments arguments{
      .slots = slots,
      .outputs = outputs,
      .block_counts = one_launch ? nullptr : scratch,
      .blocks = blocks,
      .segments = segments,
      .segment_slots = round_up(ceil_div(slots.count, blocks * segments), kWarpSize),
      .pass = pass};
  const std::int64_t pass_blocks = pass.blocks(kThreads);
  const bool passes_later = pass.positions != nullptr;
  if (!one_launch) launch_chained(count_kernel, {blocks, kThreads, experts * sizeof(int)}, arguments, stream);
  launch_chained(
      place_kernel,
      {blocks + (passes_later ? 0 : pass_blocks), kThreads, (segments + own_counts) * experts * sizeof(int)},
      arguments, stream);
  if (passes_later) launch_chained(block_pass_kernel, {pass_blocks, kThreads}, pass, stream);
}

std::size_t sort_workspace_bytes(int experts, std::int64_t slots) {
  return sort_scratch_ints(experts, slots) * sizeof(int);
}

void sort_by_expert(int device_index, IdRange experts, const SortTensors& tensors,
                    const Execution& execution) {
  const DeviceGuard guard(device_index);
  const SortOutputs outputs{.offsets = static_cast<int*>(tensors.offsets.data),
                            .positions = static_cast<int*>(tensors.positions.data),
                            .rows = {.slots = static_cast<int*>(tensors.slots.data)}};
  sort_slots(Slots::of(experts, tensors.topk_ids), outputs, static_cast<int*>(execution.workspace),
             execution.stream);
}

}  // namespace moekit::cuda
