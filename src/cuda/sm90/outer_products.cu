// The weight gradients on Hopper. A block sums one tile over all of an expert's rows, so nothing is atomic.
//
// Both operands lie transposed in shared memory. 128 columns of the tokens are gathered for wgmma's M side.
// Up to 256 columns of the sorted rows come by TMA for its N side, and serve both blocks of a cluster. With
// many experts, storing a tile takes as long as summing it, so it waits in registers and leaves during the
// next tile's first stages.
//
// Beside the two consumer warpgroups, one warp claims tiles and fetches their slots, two load the stages in
// turn, and one thread stores.

#include "cuda/sm90/outer_products.h"

#include "cuda/launch.h"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/matrix_store.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace moekit::cuda::sm90 {
namespace {

constexpr int kConsumers = 2;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
constexpr int kCluster = 2;
constexpr int kLoaders = 2;
constexpr int kLineColumns = 64;
constexpr int kBlockColumns = kConsumers * kLineColumns;
constexpr int kStageRows = kWarpSize;
// A line of each row of a stage.
constexpr int kBoxBytes = kStageRows * kLineBytes;
constexpr int kResultBoxBytes = kLineColumns * kLineBytes;
// Stages whose slots are fetched ahead. A load returns in order with the gathers, so it is as slow as they.
constexpr int kSlotRuns = 16;
// Every tile takes a stage, so the rings keep all warps of a cluster within one lap of this queue.
constexpr int kQueueLength = 32;
// Tiles of the tokens' columns that meet each tile of the rows' together; see nth_tile_pair.
constexpr int kBand = 8;

struct Arguments {
  CUtensorMap rows_map;
  CUtensorMap result_map;
  OuterProducts products;
  // Of one expert, in tiles of a cluster.
  unsigned token_tiles;
  unsigned row_tiles;
  // The result's adjacent elements are those of the tokens' columns.
  bool transposed;
};

struct Work {
  static constexpr int kNone = -1;

  int expert;
  int first_row;
  int rows;
  int token_column;
  int row_column;

  // The first stage takes what is left by the others, which are full. It may be empty.
  [[nodiscard]] __device__ int steps() const { return max(ceil_div(rows, kStageRows), 1); }
  [[nodiscard]] __device__ TokenTile rows_of(int step) const {
    const int leading = rows - (steps() - 1) * kStageRows;
    if (step == 0) return {.first_row = first_row, .rows = leading};
    return {.first_row = first_row + leading + (step - 1) * kStageRows, .rows = kStageRows};
  }
};

template <int kTileWidth>
struct Shared {
  static constexpr int kWidth = kTileWidth;
  static constexpr int kBoxes = kWidth / kLineColumns;
  // Boxes of results that each consumer can have on their way out.
  static constexpr int kStaged = 3;
  // A box of the tokens for each consumer, then those of the rows.
  static constexpr int kStageBytes = (kConsumers + kBoxes) * kBoxBytes;
  static constexpr int kStages = (223 * 1024 - kConsumers * kStaged * kResultBoxBytes) / kStageBytes;
  static_assert(kSlotRuns + kStages + 6 <= kQueueLength);

  alignas(1024) unsigned char stages[kStages][kStageBytes];
  unsigned char staging[kConsumers][kStaged][kResultBoxBytes];
  int slots[kSlotRuns][kStageRows];
  Work queue[kQueueLength];
  unsigned tickets[kQueueLength];
  Barrier stage_full[kStages];
  Barrier stage_empty[kStages];
  Barrier slots_full[kSlotRuns];
  Barrier slots_empty[kSlotRuns];
  Barrier staging_full[kConsumers][kStaged];
  Barrier staging_empty[kConsumers][kStaged];
  Barrier ticket_sent[kQueueLength];
  Barrier announced[kQueueLength];

  __device__ void init_barriers() {
    constexpr int kWarps = kWarpgroupThreads / kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    const int index = threadIdx.x % kWarpSize;
    if (warp == 0 && index < kStages) {
      stage_full[index].init(1 + kWarpSize);
      stage_empty[index].init(kCluster * kConsumers * kWarps);
    }
    if (warp == 1 && index < kSlotRuns) {
      slots_full[index].init(kWarpSize);
      slots_empty[index].init(1);
    }
    if (warp == 2 && index < kConsumers * kStaged) {
      staging_full[index / kStaged][index % kStaged].init(kWarps);
      staging_empty[index / kStaged][index % kStaged].init(1);
    }
    if (warp == 3) ticket_sent[index].init(1);
    if (warp == 4) announced[index].init(1);
    publish_to_tma();
  }

  [[nodiscard]] __device__ std::uint32_t box_address(int stage, int box) const {
    return shared_address(stages) + stage * kStageBytes + box * kBoxBytes;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_work(Visit visit) {
    for (RingCursor<kQueueLength> place;; place.advance()) {
      announced[place.slot].wait(place.parity);
      const Work work = queue[place.slot];
      if (work.expert == Work::kNone) return;
      visit(work);
    }
  }
};

// The first block of a cluster claims tiles for both. The whole warp gets the result.
template <typename State>
__device__ unsigned claim(const Arguments& arguments, State& shared, const RingCursor<kQueueLength>& place,
                          unsigned tiles) {
  Barrier& sent = shared.ticket_sent[place.slot];
  unsigned ticket = 0;
  if (threadIdx.x % kWarpSize == 0 && cluster_rank() == 0) {
    // Each cluster ends on one ticket past the last tile.
    ticket = count_around(arguments.products.next_ticket, tiles + gridDim.x / kCluster);
    send_word(1, shared.tickets[place.slot], ticket, sent);
  } else if (threadIdx.x % kWarpSize == 0) {
    sent.arrive_expecting(sizeof(ticket));
    sent.wait(place.parity);
    ticket = shared.tickets[place.slot];
  }
  return __shfl_sync(kWholeWarp, ticket, 0);
}

template <typename State>
__device__ void schedule(const Arguments& arguments, State& shared) {
  const training::SortedSlots& sorted = arguments.products.sorted;
  const int lane = threadIdx.x % kWarpSize;
  const unsigned expert_tiles = arguments.token_tiles * arguments.row_tiles;
  const unsigned tiles = expert_tiles * sorted.experts();
  RingCursor<kSlotRuns> run;
  for (RingCursor<kQueueLength> place;; place.advance()) {
    const unsigned ticket = claim(arguments, shared, place, tiles);
    Work work{.expert = Work::kNone};
    if (ticket < tiles) {
      const int expert = static_cast<int>(ticket / expert_tiles);
      const TilePair pair =
          nth_tile_pair(ticket % expert_tiles, arguments.token_tiles, arguments.row_tiles, kBand);
      work = {expert, sorted.offsets[expert], sorted.offsets[expert + 1] - sorted.offsets[expert],
              (pair.token_tile * kCluster + cluster_rank()) * kBlockColumns,
              pair.weight_tile * State::kWidth};
    }
    if (lane == 0) {
      shared.queue[place.slot] = work;
      shared.announced[place.slot].arrive();
    }
    if (ticket >= tiles) return;
#pragma unroll 1
    for (int step = 0; step < work.steps(); ++step, run.advance()) {
      const TokenTile rows = work.rows_of(step);
      shared.slots_empty[run.slot].wait(run.parity ^ 1);
      if (lane < rows.rows)
        copy_word(shared_address(&shared.slots[run.slot][lane]), sorted.tiles.slots + rows.first_row + lane);
      shared.slots_full[run.slot].arrive_after_copies();
    }
  }
}

// As load_box, into both blocks of the cluster.
__device__ void load_rows_for_both(std::uint32_t destination, const CUtensorMap& map, TileCorner corner,
                                   Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.end_row), "r"(kTileEdge),
      "r"(barrier.address()), "h"(std::uint16_t{3})
      : "memory");
}

// The warps take stages in turn. What lies past a stage's rows arrives as zeros, in both operands.
template <typename State>
__device__ void load(const Arguments& arguments, State& shared, int warp) {
  constexpr int kRowsPerPass = kWarpSize / kLineChunks;
  constexpr int kPasses = kStageRows / kRowsPerPass;
  constexpr int kChunkColumns = kChunkBytes / 2;
  const training::Rows& tokens = arguments.products.tokens;
  const int lane = threadIdx.x % kWarpSize;
  const int line = lane / kLineChunks;
  const int chunk = lane % kLineChunks;
  const auto row_bytes = static_cast<std::uint32_t>(tokens.stride * 2);
  RingCursor<State::kStages> stage{.slot = warp};
  RingCursor<kSlotRuns> run{.slot = warp};
  int step = warp;
  shared.for_each_work([&](const Work& work) {
    // Columns past the edge, which are never stored, repeat the last ones.
    const std::uint16_t* sources[kConsumers];
#pragma unroll
    for (int box = 0; box < kConsumers; ++box) {
      sources[box] =
          static_cast<const std::uint16_t*>(tokens.data) +
          min(work.token_column + box * kLineColumns + chunk * kChunkColumns, tokens.width - kChunkColumns);
    }
#pragma unroll 1
    for (; step < work.steps(); step += kLoaders, stage.skip(kLoaders), run.skip(kLoaders)) {
      const TokenTile rows = work.rows_of(step);
      shared.slots_full[run.slot].wait(run.parity);
      const int token =
          lane < rows.rows ? arguments.products.sorted.slots.token_of(shared.slots[run.slot][lane]) : 0;
      std::uint32_t own_tokens[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        own_tokens[pass] = __shfl_sync(kWholeWarp, token, pass * kRowsPerPass + line);
      shared.slots_empty[run.slot].arrive_once_per_warp();

      Barrier& full = shared.stage_full[stage.slot];
      shared.stage_empty[stage.slot].wait(stage.parity ^ 1);
#pragma unroll
      for (int i = 0; i < kPasses * kConsumers; ++i) {
        const int pass = i / kConsumers;
        const int box = i % kConsumers;
        copy_chunk(shared.box_address(stage.slot, 0) + swizzled(pass % 2 * kRowsPerPass + line, chunk) +
                       (box * kBoxBytes + pass / 2 * 8 * kLineBytes),
                   row_address(sources[box], own_tokens[pass], row_bytes),
                   pass * kRowsPerPass < rows.rows - line);
      }
      full.arrive_after_copies();
      // The blocks load alternate boxes of the sorted rows, each for both.
      if (is_elected()) {
        full.arrive_expecting(State::kBoxes * kBoxBytes);
#pragma unroll
        for (int first = 0; first < State::kBoxes; first += kCluster) {
          const int box = first + cluster_rank();
          if (box >= State::kBoxes) break;
          load_rows_for_both(shared.box_address(stage.slot, kConsumers + box), arguments.rows_map,
                             corner_in_tile(rows, work.row_column + box * kLineColumns, 0), full);
        }
      }
      __syncwarp();
    }
    step -= work.steps();
  });
}

// One thread sends the staged boxes on, so that no consumer waits for a fence.
template <typename State>
__device__ void store(const Arguments& arguments, State& shared) {
  const std::uint64_t policy = evict_first_policy();
  RingCursor<State::kStaged> place;
  Barrier* sending = nullptr;
  shared.for_each_work([&](const Work& work) {
#pragma unroll 1
    for (int box = 0; box < State::kBoxes; ++box, place.advance()) {
#pragma unroll
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const int token_column = work.token_column + consumer * kLineColumns;
        const int row_column = work.row_column + box * kLineColumns;
        shared.staging_full[consumer][place.slot].wait(place.parity);
        publish_to_tma();
        store_box(arguments.result_map,
                  arguments.transposed ? int3{token_column, row_column, work.expert}
                                       : int3{row_column, token_column, work.expert},
                  shared_address(shared.staging[consumer][place.slot]), policy);
        commit_stores();
        wait_until_stores_read<1>();
        if (sending != nullptr) sending->arrive();
        sending = &shared.staging_empty[consumer][place.slot];
      }
    }
  });
  wait_until_stores_read<0>();
}

// clang-format off
#define MOEKIT_SUMS_AT_16(i) MOEKIT_SUMS_AT(i), MOEKIT_SUMS_AT((i) + 4), MOEKIT_SUMS_AT((i) + 8), MOEKIT_SUMS_AT((i) + 12)
#define MOEKIT_SUMS_256 MOEKIT_SUMS_192, MOEKIT_SUMS_AT_16(96), MOEKIT_SUMS_AT_16(112)
#define MOEKIT_NAMES_256 MOEKIT_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// clang-format on

// Starts sums = (add ? sums : 0) + tokensᵀ·rows, for 16 lines of one box of tokens and of all boxes of rows.
template <typename T, int kCount>
__device__ void start_outer_product(float (&sums)[kCount], std::uint32_t tokens, std::uint32_t rows,
                                    bool add) {
  // A descriptor's second stride leads from one box to the next.
  constexpr std::uint64_t kToNextBox = std::uint64_t{(kBoxBytes - 8 * kLineBytes) >> 4} << 16;
  const std::uint64_t left = TileDescriptor(tokens).at(0);
  const std::uint64_t right = TileDescriptor(rows).at(0) + kToNextBox;
  MOEKIT_WGMMA_16(192, "%96", "%97, %98, add, 1, 1, 1, 1", "l"(left), "l"(right))
  MOEKIT_WGMMA_16(256, "%128", "%129, %130, add, 1, 1, 1, 1", "l"(left), "l"(right))
}

// A consumer's rounded tile, on its way out through a ring of staged boxes.
template <typename T, typename State>
class FinishedTile {
 public:
  __device__ FinishedTile(State& shared, int consumer, bool transposed)
      : shared_(shared), consumer_(consumer), transposed_(transposed) {}

  __device__ __forceinline__ void take(const float (&sums)[State::kWidth / 2]) {
#pragma unroll
    for (int i = 0; i < State::kWidth / 4; ++i)
      pairs_[i / 4][i % 4] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
    pin(pairs_);
    held_ = true;
  }

  __device__ __forceinline__ void stage(int box) {
    if (!held_) return;
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x % kWarpgroupThreads / kWarpSize;
    const std::uint32_t staged = shared_address(shared_.staging[consumer_][place_.slot]);
    shared_.staging_empty[consumer_][place_.slot].wait(place_.parity ^ 1);
    if (transposed_) {
      const std::uint32_t own = staged + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) store_matrices<true>(own + i * 16 * kLineBytes, pairs_[4 * box + i]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_matrices<false>(staged + swizzled(16 * warp + lane % 16, 2 * i + lane / 16),
                              pairs_[4 * box + i]);
    }
    __syncwarp();
    shared_.staging_full[consumer_][place_.slot].arrive_once_per_warp();
    place_.advance();
  }

 private:
  State& shared_;
  int consumer_;
  bool transposed_;
  bool held_ = false;
  RingCursor<State::kStaged> place_;
  Fragment pairs_[State::kWidth / 16] = {};
};

template <typename T, typename State>
__device__ void consume(const Arguments& arguments, State& shared, int consumer) {
  RingCursor<State::kStages> stage;
  FinishedTile<T, State> finished(shared, consumer, arguments.transposed);
  float sums[State::kWidth / 2] = {};
  const auto multiply = [&](int first_line, bool add) {
    start_outer_product<T>(sums, shared.box_address(stage.slot, consumer) + first_line * kLineBytes,
                           shared.box_address(stage.slot, kConsumers) + first_line * kLineBytes, add);
  };
  const auto add_full_stage = [&] {
    const int previous = stage.slot;
    stage.advance();
    shared.stage_full[stage.slot].wait(stage.parity);
    begin_products();
    multiply(0, true);
    multiply(16, true);
    commit_products();
    wait_for_products<1>();
    arrive_in_both(shared.stage_empty[previous]);
  };

  shared.for_each_work([&](Work work) {
    // The shuffle tells the compiler that the branches below split no warp.
    work.rows = __shfl_sync(kWholeWarp, work.rows, 0);
    const int steps = work.steps();
    shared.stage_full[stage.slot].wait(stage.parity);
    begin_products();
    multiply(0, false);
    commit_products();
    if (work.rows_of(0).rows > 16) {
      begin_products();
      multiply(16, true);
      commit_products();
    }
    // The boxes leave at an even pace, where the tile is long enough.
    const int pace = max((steps - 1) / State::kBoxes, 1);
    int step = 1;
#pragma unroll
    for (int box = 0; box < State::kBoxes; ++box) {
#pragma unroll 1
      for (; step < min(steps, box * pace + 2); ++step) add_full_stage();
      finished.stage(box);
    }
#pragma unroll 1
    for (; step < steps; ++step) add_full_stage();
    wait_for_products<0>();
    pin(sums);
    arrive_in_both(shared.stage_empty[stage.slot]);
    stage.advance();
    finished.take(sums);
  });
#pragma unroll
  for (int box = 0; box < State::kBoxes; ++box) finished.stage(box);
}

template <typename T, typename State>
__global__ void __launch_bounds__(kThreads, 1) outer_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<State*>(shared_bytes);
  shared.init_barriers();
  sync_cluster();
  wait_for_previous_kernel();

  // A block must outlive what the other sends it, so every role ends at the cluster's barrier.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == 0) {
      if (is_elected()) store(arguments, shared);
    } else if (warp == 1) {
      schedule(arguments, shared);
    } else {
      load(arguments, shared, warp - 2);
    }
    __syncwarp();
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<T>(arguments, shared, warp / 4 - 1);
    sync_cluster();
  }
}

template <typename State>
void launch(const OuterProducts& products, void* stream) {
  static_assert(sizeof(State) <= 227 * 1024);
  const training::Rows& rows = products.rows;
  const Projection result{products.result};
  const Gemm as_weights{.up = Matrices::of(result),
                        .layout = layout_of({}, result),
                        .experts = products.sorted.experts(),
                        .depth = rows.width,
                        .width = products.tokens.width};
  const Arguments arguments{
      .rows_map = tile_rows_map({rows.data, rows.type, products.sorted.slots.count, rows.width, rows.stride},
                                kStageRows),
      .result_map = weight_map(as_weights, 0, kLineColumns),
      .products = products,
      .token_tiles = static_cast<unsigned>(ceil_div(products.tokens.width, kCluster * kBlockColumns)),
      .row_tiles = static_cast<unsigned>(ceil_div(rows.width, State::kWidth)),
      .transposed = as_weights.layout == WeightLayout::columns};
  const std::int64_t clusters =
      std::min<std::int64_t>(std::int64_t{as_weights.experts} * arguments.token_tiles * arguments.row_tiles,
                             products.multiprocessors / kCluster);
  launch_chained(rows.type == DType::fp16 ? outer_kernel<__half, State> : outer_kernel<__nv_bfloat16, State>,
                 {clusters * kCluster, kThreads, sizeof(State), kCluster}, arguments, stream);
}

}  // namespace

void sum_outer_products(const OuterProducts& products, void* stream) {
  const int width = products.rows.width;
  // The narrower tile is a little slower, so it must save a tenth of the products.
  if (10 * round_up(width, 192) < 9 * round_up(width, 256)) return launch<Shared<192>>(products, stream);
  launch<Shared<256>>(products, stream);
}

}  // namespace moekit::cuda::sm90
