// The kernel for up to 32 slots: one launch from the ids to y. Unless it splits strands, it gives the bits of
// the sm90 kernel.
//
// A block takes whole rows of weights, and multiplies each slot by itself. It owns some columns of y, and
// sums them over all slots, so the one exchange between blocks is that of GEMM 1's results.

#include "cuda/decode/dense_codec.cuh"
#include "cuda/decode/strand/inputs.cuh"
#include "cuda/decode/strand/loader.cuh"
#include "cuda/decode/strand/math.cuh"
#include "cuda/decode/strand/results.cuh"
#include "cuda/decode/strand/turnstile.cuh"
#include "cuda/formats/e4m3.cuh"
#include "cuda/formats/fp4.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/int8.cuh"
#include "cuda/launch.h"

namespace moekit::cuda::decode::strand {
namespace {

// After the warps that multiply come the router, its assistant, and the loaders.
constexpr int kRouter = kPlaces;
constexpr int kFirstLoader = kRouter + kHelpers / kWarpSize;
constexpr int kThreads = (kFirstLoader + kLoaders) * kWarpSize;

// The warpgroups have barriers 1 and 2.
using FirstGemmNoted = Meeting<8, kMultipliers>;
using RoutedMultipliers = Meeting<4, kMultipliers + kWarpSize>;
using RoutedAssistant = Meeting<5, kHelpers>;
using Arrived = Meeting<7, (1 + kLoaders) * kWarpSize>;
using SecondGemmNoted = Meeting<6, kMultipliers + kHelpers>;

// Returns how many shares of GEMM 1 this block has.
__device__ int await_shares() {
  SharedState& shared = shared_state();
  shared.shares_listed.wait(0);
  admit_next_kernel();
  return shared.share_count;
}

__device__ void route(const Arguments& arguments) {
  SharedState& shared = shared_state();
  const Slots& slots = arguments.slots;
  const int lane = lane_index();
  Turnstile turnstile(arguments);
  if (lane == 0) turnstile.arrive();
  if (lane < kMostStages) {
    shared.full[lane].init(kLoaders);
    shared.empty[lane].init(kPlaces);
  }
  if (lane == 0) shared.shares_listed.init(1);
  shared.largest[0][lane] = shared.largest[1][lane] = 0;
  sm90::publish_to_tma();
  if (lane == 0) {
    shared.arrival = turnstile.arrival();
    shared.mailbox = turnstile.launch() % 2;
    shared.shares[0] = turnstile.share();
  }
  Arrived::pass();
  int inverse = ceil_div(1 << 18, lane + 1);
  asm volatile("" : "+r"(inverse));

  await_previous_kernel();
  Routing& routing = shared.routing;
  const bool identity = slots.place_in(arguments.identity_ids, min(lane, slots.count - 1)) >= 0;
  const int expert = own_expert(slots);
  const unsigned live_slots = __ballot_sync(kWholeWarp, expert >= 0);
  const int row = __popc(live_slots & ((1U << lane) - 1));
  if (expert >= 0) {
    routing.experts[row] = expert;
    routing.slots[row] = lane;
  }
  routing.rows = __popc(live_slots);
  routing.live_slots = live_slots;
  routing.identity_slots = __ballot_sync(kWholeWarp, identity);
  if (lane + 1 == __popc(live_slots)) routing.inverse_rows = inverse;
  RoutedAssistant::join();
  RoutedMultipliers::pass();
  if (lane == 0) {
    shared.share_count = 1 + turnstile.take_leftovers(shared.shares + 1);
    shared.shares_listed.arrive();
  }
  __syncwarp();
  admit_next_kernel();
}

template <typename Math>
__device__ void assist(const Arguments& arguments, int warp) {
  if (warp == kRouter) {
    route(arguments);
  } else {
    if (lane_index() < 4) {
      const WeightMaps& maps = arguments.maps[lane_index() / 2];
      sm90::prefetch_map(maps.values[lane_index() % 2]);
      if (Math::kBits == 4 && !Math::kHasGroups) sm90::prefetch_map(maps.scales[lane_index() % 2]);
    }
    await_previous_kernel();
    RoutedAssistant::join();
    empty_other_mailbox(arguments);
    note_other_terms<typename Math::Type>(arguments);
  }
  const SharedState& shared = shared_state();
  note_strands<Math>(arguments, Share(arguments, 1, shared.arrival, shared.routing.rows),
                     threadIdx.x - kMultipliers, kHelpers);
  SecondGemmNoted::pass();
  const int shares = await_shares();
#pragma unroll 1
  for (int turn = 0; turn < shares; ++turn) {
    if (turn > 0) Multiplied::join();
    send<typename Math::Type>(arguments, Share(arguments, 0, shared.shares[turn], shared.routing.rows));
  }
  write_y<typename Math::Type>(arguments);
}

template <typename Math>
__device__ void load_weights(const Arguments& arguments, int index) {
  const SharedState& shared = shared_state();
  Loader<Math> loader(arguments, index);
  Arrived::join();
#pragma unroll 1
  for (int turn = 0, gemm = 0; gemm == 0;) {
    gemm = turn > 0 && __all_sync(kWholeWarp, turn == await_shares()) ? 1 : 0;
    if (loader.load(gemm, uniform(gemm == 0 ? shared.shares[turn] : shared.arrival))) ++turn;
  }
}

template <typename Math>
__device__ void multiply(const Arguments& arguments, const Share& share, int warp, Cursor& stage) {
  const Phase& phase = arguments.phases[share.gemm()];
  const int pieces = uniform(phase.pieces);
  const int round_strands = uniform(phase.round_strands);
#pragma unroll 1
  for (int first = 0; first < share.strands(); first += round_strands) {
    // Without it, ptxas loses sight of the warp's convergence.
    __syncwarp();
    const Round round(min(share.strands() - first, round_strands));
    const int place = Math::kSharesStrands ? warp : warp << round.shift;
    const int in_round = Math::kSharesStrands ? round.strand_at(warp) : warp;
    const int own_piece = Math::kSharesStrands ? round.piece_at(warp) : 0;
    // A warp with no strand of its own goes through the motions with the last.
    const bool has_strand = in_round < round.strands;
    const int strand = first + min(in_round, round.strands - 1);
    const StrandNote note = find(phase.notes)[strand];
    Math math(arguments, phase,
              {round, place, has_strand, own_piece, note.input_row * pieces + own_piece,
               strand * pieces + own_piece});
    float sums[4] = {};
#pragma unroll 1
    for (int piece = 0; piece < pieces; piece += round.stage_pieces(), stage.advance(arguments))
      math.add(stage, min(round.stage_pieces(), pieces - piece), sums);
    math.finish(sums);
    if (has_strand && own_piece == 0) store_strand<Math>(phase, strand, note, share.gemm() == 1, sums);
  }
}

template <typename Math>
__device__ void run_gemms(const Arguments& arguments, int warp) {
  const SharedState& shared = shared_state();
  Cursor stage;
  await_previous_kernel();
#pragma unroll 1
  for (int gemm = 0, turn = 0;;) {
    if (gemm + turn == 0 && scales_rows<Math>(arguments)) RoutedMultipliers::join();
    if (turn == 0) receive_inputs<Math>(arguments, gemm);
    if (gemm + turn == 0 && !scales_rows<Math>(arguments)) RoutedMultipliers::join();
    const Share share(arguments, gemm, uniform(gemm == 0 ? shared.shares[turn] : shared.arrival),
                      uniform(shared.routing.rows));
    if (gemm == 0) {
      note_strands<Math>(arguments, share, threadIdx.x, kMultipliers);
      FirstGemmNoted::join();
    } else {
      SecondGemmNoted::join();
    }
    multiply<Math>(arguments, share, warp, stage);
    Multiplied::join();
    if (gemm == 1) return;
    if (__all_sync(kWholeWarp, ++turn == await_shares())) {
      gemm = 1;
      turn = 0;
    } else {
      // The results must have been sent.
      Multiplied::join();
    }
  }
}

// Where shared memory allows, two blocks fit on a multiprocessor: the next launch gets ready during this one.
template <typename Math>
__global__ void __launch_bounds__(kThreads, 2) strand_kernel(const __grid_constant__ Arguments arguments) {
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kRouter) {
    run_gemms<Math>(arguments, warp);
  } else if (warp < kFirstLoader) {
    assist<Math>(arguments, warp);
  } else {
    load_weights<Math>(arguments, warp - kFirstLoader);
  }
}

template <typename Math>
void launch_math(const Arguments& arguments, void* stream) {
  launch_chained(strand_kernel<Math>,
                 {arguments.blocks.value(), kThreads, static_cast<std::size_t>(arguments.shared_bytes)},
                 arguments, stream);
}

template <typename Codec>
void launch_expanding(const Arguments& arguments, void* stream) {
  if (arguments.splits_strands) return launch_math<ChainMath<Codec, true>>(arguments, stream);
  launch_math<ChainMath<Codec>>(arguments, stream);
}

// Its scales multiply the sums of each 32 inputs.
template <typename T>
struct Mxfp8 : E4m3<T> {
  static constexpr Scaling kScaling = Scaling::exponents;
};

template <typename T>
void launch_format(const Arguments& arguments, void* stream) {
  const Format format = arguments.gemms[0].format;
  if (!is_quantized(format)) return launch_math<ChainMath<Dense<T>>>(arguments, stream);
  if (format == Format::int4) return launch_expanding<Int4<T>>(arguments, stream);
  if (format == Format::nvfp4) return launch_expanding<Nvfp4<T>>(arguments, stream);
  if constexpr (!kIsHalf<T>) {
    if (format == Format::mxfp4) return launch_expanding<Mxfp4<T>>(arguments, stream);
    if (format == Format::mxfp8 && !arguments.splits_strands)
      return launch_math<ChainMath<FoldedMxfp8>>(arguments, stream);
  }
  if (format == Format::int8) return launch_expanding<Int8<T>>(arguments, stream);
  if (format == Format::mxfp8) return launch_math<ChainMath<Mxfp8<T>, true>>(arguments, stream);
  if (arguments.input_format == InputFormat::plain) return launch_expanding<E4m3<T>>(arguments, stream);
  launch_math<Fp8Math<T>>(arguments, stream);
}

}  // namespace

void launch(const Arguments& arguments, void* stream) {
  if (arguments.gemms[1].output_type == DType::fp16) return launch_format<__half>(arguments, stream);
  launch_format<__nv_bfloat16>(arguments, stream);
}

}  // namespace moekit::cuda::decode::strand
