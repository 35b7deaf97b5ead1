#pragma once

#include "cuda/decode/load_records.cuh"
#include "cuda/decode/strand/shared.cuh"

namespace moekit::cuda::decode::strand {

inline constexpr int kLoaders = 4;

// A warp that copies weights into some places of each stage. It runs on into GEMM 2 while the other warps
// wait for that one's inputs. Those would queue behind the weights, so it asks for only a few stages at a
// time.
template <typename Math>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, int index)
      : arguments_(arguments), first_place_(index * kOwnPlaces), rows_(arguments.slots.count) {}

  // The first call guesses that all slots are live, and waits for the previous kernel only once all else is
  // ready. It returns false, and has loaded nothing, if the guess was wrong.
  __device__ bool load(int gemm, int share_index) {
    const Share share(arguments_, gemm, share_index, rows_);
    const Phase& phase = arguments_.phases[gemm];
    SharedState& shared = shared_state();
#pragma unroll 1
    for (int first = 0; first < share.strands() || !routed_; first += phase.round_strands) {
      const Round round(min(share.strands() - first, phase.round_strands));
      // Each lane works out one place. The uniform datapath would take several times as long.
      const int place = first_place_ + lane_index() % kOwnPlaces;
      const bool used = round.strand_at(place) < round.strands;
      const Strand strand = used ? share[first + round.strand_at(place)] : Strand{};
      Source sources[kOwnPlaces];
#pragma unroll
      for (int i = 0; i < kOwnPlaces; ++i) {
        const auto of_place = [&](int value) { return __shfl_sync(kWholeWarp, value, i); };
        sources[i] = {of_place(strand.row), of_place(strand.half), of_place(strand.first_output),
                      of_place(used ? round.piece_at(place) : phase.pieces)};
      }
      if (!routed_ && !read_routing()) return false;
      if (round.strands == 0) break;
#pragma unroll
      for (Source& source : sources) source.expert = __shfl_sync(kWholeWarp, experts_, source.expert);

#pragma unroll 1
      for (int piece = 0; piece < phase.pieces; piece += round.stage_pieces()) {
        wait_for_room(phase);
        if (sm90::is_elected()) {
          int bytes = 0;
#pragma unroll
          for (int i = 0; i < kOwnPlaces; ++i) {
            if (piece + sources[i].piece >= phase.pieces) continue;
            copy(arguments_.maps[gemm], sources[i], piece, first_place_ + i);
            bytes += Math::kPieceBytes;
          }
          shared.full[written_.slot].arrive_expecting(bytes);
        }
        written_.advance(arguments_);
        ++in_flight_;
      }
    }
    return true;
  }

 private:
  static constexpr int kOwnPlaces = kPlaces / kLoaders;

  struct Source {
    // At first, its row.
    int expert;
    int half;
    int first_output;
    // In the first stage.
    int piece;
  };

  // Returns whether all slots are live.
  __device__ bool read_routing() {
    await_previous_kernel();
    experts_ = own_expert(arguments_.slots);
    const unsigned live_slots = __ballot_sync(kWholeWarp, experts_ >= 0);
    routed_ = true;
    if (__popc(live_slots) == rows_) return true;
    rows_ = __popc(live_slots);
    experts_ = __shfl_sync(kWholeWarp, experts_, __fns(live_slots, 0, lane_index() + 1));
    return false;
  }

  __device__ void wait_for_room(const Phase& phase) {
    if (in_flight_ == 0) return;
    SharedState& shared = shared_state();
    shared.empty[written_.slot].wait(written_.parity ^ 1);
#pragma unroll 1
    while (in_flight_ >= min(window_, phase.stages_in_flight)) {
      shared.full[landed_.slot].wait(landed_.parity);
      landed_.advance(arguments_);
      --in_flight_;
      ++window_;
    }
  }

  // What lies outside a matrix arrives as zeros.
  __device__ void copy(const WeightMaps& maps, const Source& source, int stage_piece, int place) const {
    const unsigned char* const destination = written_.piece<Math>(place);
    sm90::Barrier& full = shared_state().full[written_.slot];
    const int input = (stage_piece + source.piece) * box_depth(Math::kBits);
    if constexpr (Math::kBits == 4) {
      const int slab = static_cast<unsigned>(input) / kRecordDepth;
      load_records(destination, maps.values[source.half], source.first_output, slab, source.expert, full,
                   sm90::evict_first_policy());
      // The record's other half has its scales in the same burst of memory, so these are left in L2.
      if constexpr (!Math::kHasGroups) {
        load_records(destination + kStrandRows * kLineBytes, maps.scales[source.half], source.first_output,
                     slab, source.expert, full, sm90::evict_normal_policy());
      }
    } else {
      sm90::load_box(shared_address(destination), maps.values[source.half],
                     int3{input, source.first_output, source.expert}, full, sm90::evict_first_policy());
    }
  }

  const Arguments& arguments_;
  int first_place_;
  bool routed_ = false;
  int rows_;
  // Lane r has that of row r.
  int experts_ = 0;
  int in_flight_ = 0;
  // It starts small, so that the first stage comes soon.
  int window_ = 2;
  Cursor written_;
  Cursor landed_;
};

}  // namespace moekit::cuda::decode::strand
