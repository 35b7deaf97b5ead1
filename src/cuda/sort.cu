// Each block owns a span of the slots, and each of its warps a segment of that span. Counting the experts of
// every segment tells each warp where its rows start, so it can place them in order without atomics.
//
// Each instruction runs only a few times, and first comes from a cold cache, so the code is kept short.

#include "cuda/sort.h"

#include <algorithm>

#include "cuda/api.h"
#include "cuda/block_pass.cuh"
#include "cuda/counters.cuh"
#include "cuda/element.cuh"
#include "cuda/fast_divisor.h"
#include "cuda/launch.h"
#include "cuda/stripes.h"
#include "layer/integer.h"

namespace moekit::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kSingleBlockSlots = 1024;
// Up to these sizes each block counts the other spans for itself, which is quicker than waiting for them.
constexpr int kMostSelfCountedSlots = 6144;
constexpr int kMostSelfCountedExperts = 2048;
constexpr int kShortestSpan = 512;
// Every block reads every other's counts.
constexpr int kMostBlocks = 64;
// Stays under the 48 KB that need no permission.
constexpr int kMostCursors = 12000;

struct SortArguments {
  Slots slots;
  FastDivisor top_k;
  SortOutputs outputs;
  int* block_counts;  // [blocks, experts], or null if each block counts all slots
  // Null unless the blocks that write `block_counts` share the launch. Then the tickets, and their progress.
  unsigned* counters;
  int blocks;    // that place slots
  int segments;  // in a block
  FastDivisor segment_slots;
  BlockPass pass;

  [[nodiscard]] __device__ int span() const { return segments * segment_slots.value(); }
  [[nodiscard]] __device__ bool counts_other_spans() const { return block_counts == nullptr && blocks > 1; }
  // Any further ones run the pass.
  [[nodiscard]] __host__ __device__ int sorting_blocks() const {
    return counters == nullptr ? blocks : 2 * blocks;
  }
};

int block_count(std::int64_t slots) {
  if (slots <= kSingleBlockSlots) return 1;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(slots, kShortestSpan), kMostBlocks));
}

bool counts_for_itself(int experts, std::int64_t slots) {
  return slots <= (experts <= kMostSelfCountedExperts ? kMostSelfCountedSlots : kSingleBlockSlots);
}

// Slots::expert_of in two steps. The first neither branches nor uses what it loads, so several can overlap.
class LoadedId {
 public:
  LoadedId() = default;
  __device__ LoadedId(const SortArguments& arguments, int slot) {
    const Slots& slots = arguments.slots;
    const int wide = slots.ids_type == DType::int64 ? 1 : 0;
    const std::int64_t index = slot + slot / arguments.top_k * (slots.ids_stride - slots.top_k);
    const int* const words = static_cast<const int*>(slots.ids) + (index << wide);
    low_ = words[0];
    high_ = words[wide];
  }

  [[nodiscard]] __device__ int expert(const Slots& slots) const {
    const std::int64_t wide_id = std::int64_t{high_} << 32 | static_cast<unsigned>(low_);
    return Slots::place_of_id(slots.experts, slots.ids_type == DType::int64 ? wide_id : low_);
  }

 private:
  int low_ = 0;
  int high_ = 0;
};

// Shared memory has a row of counts for each segment. If the block counts the other spans too, the earlier
// ones have a row before those, and the later ones a row after.
__device__ int* segment_counts(const SortArguments& arguments) {
  extern __shared__ int counts[];
  return counts + (arguments.counts_other_spans() ? arguments.slots.experts.count : 0);
}

__device__ void count_segments(const SortArguments& arguments, int block) {
  constexpr int kInFlight = 8;
  const Slots& slots = arguments.slots;
  const int experts = slots.experts.count;
  const int others = arguments.counts_other_spans() ? 1 : 0;
  int* const counts = segment_counts(arguments);
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x) - others * experts; i < (arguments.segments + others) * experts;
       i += kThreads)
    counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  const int own = block * arguments.span();
  const int end = others == 1 ? slots.count : min(own + arguments.span(), slots.count);
#pragma unroll 1
  for (int first = (others == 1 ? 0 : own) + threadIdx.x; first < end; first += kInFlight * kThreads) {
    LoadedId ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) ids[i] = {arguments, min(first + i * kThreads, end - 1)};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = first + i * kThreads;
      if (slot >= end) break;
      const int expert = ids[i].expert(slots);
      const int row = slot < own ? -1 : min((slot - own) / arguments.segment_slots, arguments.segments);
      if (expert >= 0) atomicAdd(&counts[row * experts + expert], 1);
    }
  }
  __syncthreads();
}

__device__ int rows_in_span(const SortArguments& arguments, int expert) {
  int rows = 0;
#pragma unroll 4
  for (int segment = 0; segment < arguments.segments; ++segment)
    rows += segment_counts(arguments)[segment * arguments.slots.experts.count + expert];
  return rows;
}

__device__ void write_block_counts(const SortArguments& arguments, int block) {
  const int experts = arguments.slots.experts.count;
#pragma unroll 1
  for (int expert = threadIdx.x; expert < experts; expert += kThreads)
    arguments.block_counts[block * experts + expert] = rows_in_span(arguments, expert);
}

// The lanes that hold the same key, which is under `limit`. Quicker than match.any when most keys differ.
__device__ unsigned lanes_with_key(int key, int limit) {
  unsigned lanes = kWholeWarp;
#pragma unroll 1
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
__device__ void write_tiles(const SortArguments& arguments, int block, int first_tile, int count, int expert,
                            int first_row, int expert_rows) {
  TokenTile* const tiles = arguments.outputs.rows.tiles + first_tile;
  const int step = arguments.outputs.tile_step;
  int left = expert_rows;
#pragma unroll 1
  for (int tile = 0; tile < count; ++tile) {
    const int rows = min(left, round_up(ceil_div(left, count - tile), step));
    if (tile % arguments.blocks == block) tiles[tile] = {expert, first_row, rows, expert_rows};
    first_row += rows;
    left -= rows;
  }
}

struct ExpertRows {
  int all = 0;
  int in_earlier_spans = 0;
};

__device__ ExpertRows rows_of_expert(const SortArguments& arguments, int block, int expert) {
  const int experts = arguments.slots.experts.count;
  ExpertRows rows;
  if (arguments.block_counts == nullptr) {
    rows.all = rows_in_span(arguments, expert);
    if (!arguments.counts_other_spans()) return rows;
    const int* const counts = segment_counts(arguments) + expert;
    return {counts[-experts] + rows.all + counts[arguments.segments * experts], counts[-experts]};
  }
  constexpr int kInFlight = 16;
#pragma unroll 1
  for (int first = 0; first < arguments.blocks; first += kInFlight) {
    int counts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      counts[i] = first + i < arguments.blocks ? arguments.block_counts[(first + i) * experts + expert] : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i == block) rows.in_earlier_spans = rows.all;
      rows.all += counts[i];
    }
  }
  return rows;
}

// Turns the counts into each segment's first row, a thread for each expert. Returns the number of rows.
__device__ int find_first_rows(const SortArguments& arguments, int block) {
  const SortOutputs& outputs = arguments.outputs;
  const int experts = arguments.slots.experts.count;
  int2 total{};  // rows, tiles
#pragma unroll 1
  for (int base = 0; base < experts; base += kThreads) {
    const int expert = base + threadIdx.x;
    const ExpertRows rows = expert < experts ? rows_of_expert(arguments, block, expert) : ExpertRows{};
    const int tiles = outputs.tile_rows == 0 ? 0 : ceil_div(rows.all, outputs.tile_rows);
    const int2 start = scan_block({rows.all, tiles}, total);
    if (expert >= experts) continue;
    int row = start.x + rows.in_earlier_spans;
#pragma unroll 4
    for (int segment = 0; segment < arguments.segments; ++segment) {
      int& entry = segment_counts(arguments)[segment * experts + expert];
      const int count = entry;
      entry = row;
      row += count;
    }
    if (outputs.offsets != nullptr && block == 0) outputs.offsets[expert] = start.x;
    write_tiles(arguments, block, start.y, tiles, expert, start.x, rows.all);
  }
  if (block == 0 && threadIdx.x == 0) {
    if (outputs.offsets != nullptr) outputs.offsets[experts] = total.x;
    if (outputs.tile_rows != 0) *outputs.rows.count = total.y;
  }
  __syncthreads();
  return total.x;
}

// A warp places its segment, 32 slots at a time.
__device__ void place_slots(const SortArguments& arguments, int block, int all_rows) {
  const Slots& slots = arguments.slots;
  const SortOutputs& outputs = arguments.outputs;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int first = block * arguments.span() + warp * arguments.segment_slots.value();
  const int end = warp < arguments.segments ? min(first + arguments.segment_slots.value(), slots.count) : 0;
  int* const cursors = segment_counts(arguments) + warp * slots.experts.count;
  const auto id_of = [&](int slot) { return slot < end ? LoadedId(arguments, slot) : LoadedId(); };
  LoadedId next = id_of(first + lane);
#pragma unroll 1
  for (int slot = first + lane; slot - lane < end; slot += kWarpSize) {
    const int expert = slot < end ? next.expert(slots) : -1;
    next = id_of(slot + kWarpSize);
    const unsigned peers = lanes_with_key(expert + 1, slots.experts.count + 1);
    const int rank = __popc(peers & ((1U << lane) - 1));
    const int row = expert < 0 ? -1 : cursors[expert] + rank;
    __syncwarp();
    if (expert >= 0 && rank == 0) cursors[expert] += __popc(peers);
    __syncwarp();
    if (row >= 0) outputs.rows.slots[row] = slot;
    if (slot < end) outputs.positions[slot] = row;
    if (slot < end && slot >= all_rows) outputs.rows.slots[slot] = -1;
  }
}

// With counters, the first blocks to arrive only count, so none waits for a block that has yet to start.
__device__ void sort_span(const SortArguments& arguments) {
  __shared__ int ticket;
  int block = blockIdx.x;
  if (arguments.counters != nullptr) {
    // An earlier sort took all its tickets before it let another kernel start, so these need not wait.
    if (threadIdx.x == 0) ticket = count_around(arguments.counters, arguments.sorting_blocks());
    __syncthreads();
    block = ticket < arguments.blocks ? ticket : ticket - arguments.blocks;
  }
  count_segments(arguments, block);
  if (arguments.counters != nullptr) {
    const bool only_counts = ticket < arguments.blocks;
    if (only_counts) write_block_counts(arguments, block);
    if (!only_counts && threadIdx.x == 0) wait_for_count(arguments.counters + 1, arguments.blocks);
    __syncthreads();
    // Those that have waited count too, so that the last of them clears the counter.
    if (threadIdx.x == 0) {
      if (only_counts) release_writes();
      count_around(arguments.counters + 1, arguments.sorting_blocks());
    }
    if (only_counts) return;
  }
  if (arguments.outputs.stripe_progress != nullptr && block == 0 && threadIdx.x < kMostStripes)
    arguments.outputs.stripe_progress[threadIdx.x] = 0;
  place_slots(arguments, block, find_first_rows(arguments, block));
}

__global__ void __launch_bounds__(kThreads) count_kernel(const __grid_constant__ SortArguments arguments) {
  count_segments(arguments, blockIdx.x);
  write_block_counts(arguments, blockIdx.x);
}

// The bound on its registers is for the pass, which needs many threads to keep memory busy.
__global__ void __launch_bounds__(kThreads, 3) place_kernel(const __grid_constant__ SortArguments arguments) {
  if (blockIdx.x < arguments.sorting_blocks()) return sort_span(arguments);
  wait_for_previous_kernel();
  run_block_pass(arguments.pass, blockIdx.x - arguments.sorting_blocks());
}

__global__ void __launch_bounds__(kThreads) block_pass_kernel(const __grid_constant__ BlockPass pass) {
  wait_for_previous_kernel();
  run_block_pass(pass, blockIdx.x);
}

}  // namespace

std::size_t sort_scratch_ints(int experts, std::int64_t slots) {
  return counts_for_itself(experts, slots) ? 0 : static_cast<std::size_t>(block_count(slots)) * experts;
}

void sort_slots(const Slots& slots, const SortOutputs& outputs, int* scratch, void* stream,
                unsigned* counters, const BlockPass& pass) {
  const int experts = slots.experts.count;
  const int blocks = block_count(slots.count);
  const bool self_counted = counts_for_itself(experts, slots.count);
  const int own_counts = self_counted && blocks > 1 ? 2 : 0;
  const int segments = std::min(kWarps, kMostCursors / experts - own_counts);
  const SortArguments arguments{.slots = slots,
                                .top_k = FastDivisor(slots.top_k),
                                .outputs = outputs,
                                .block_counts = self_counted ? nullptr : scratch,
                                .counters = self_counted ? nullptr : counters,
                                .blocks = blocks,
                                .segments = segments,
                                .segment_slots = FastDivisor(round_up(
                                    ceil_div(std::max(slots.count, 1), blocks * segments), kWarpSize)),
                                .pass = pass};
  const std::int64_t pass_blocks = pass.blocks(kThreads);
  const std::size_t bytes = (segments + own_counts) * experts * sizeof(int);
  const bool passes_later = pass.positions != nullptr;
  if (!self_counted && counters == nullptr)
    launch_chained(count_kernel, {blocks, kThreads, bytes}, arguments, stream);
  launch_chained(place_kernel,
                 {arguments.sorting_blocks() + (passes_later ? 0 : pass_blocks), kThreads, bytes}, arguments,
                 stream);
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
