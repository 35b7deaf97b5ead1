#pragma once

#include "cuda/decode/strand/group_terms.cuh"
#include "cuda/epilogue.cuh"

// From a strand's sums to y. All else that this needs is fetched beforehand, while weights are on their way.
//
// A strand's results start as its biases. Those of GEMM 2 are the terms of y: for each token, a row of the
// block's columns for each slot, and one for the addend.
namespace moekit::cuda::decode::strand {

// Adding it changes no bit of any sum.
inline constexpr float kNothing = -0.0F;

__device__ inline float routing_weight(const Slots& slots, int slot) {
  return load_float(slots.weights, slots.weights_type, slots.index_of(slot, slots.weights_stride));
}

// Starts to copy the FP8 scales of a strand. A thread has `output` as its row of those 16.
__device__ inline void fetch_scales(const Phase& phase, const Matrices& matrices, int expert, unsigned output,
                                    int strand) {
  const ScaleGrid& grid = matrices.grid;
  const int own_row = threadIdx.x % kStrandRows;
  const unsigned columns = grid.columns;
  const float* const first =
      static_cast<const float*>(matrices.scales.data) +
      matrices.scales.index(expert, (output + grid.row_offset) / grid.rows, grid.column_offset / columns);
  if (phase.has_row_scales)
    copy_word(shared_address(find(phase.row_scales) + strand * kStrandRows + own_row), first);
  const std::int64_t step =
      columns == kInputBlock && grid.column_offset % kInputBlock == 0 ? matrices.scales.column_stride : 0;
#pragma unroll 1
  for (int piece = own_row; piece < phase.pieces; piece += kStrandRows) {
    float* const scale = find(phase.weight_scales) + strand * phase.pieces + piece;
    if (phase.has_row_scales) {
      *scale = 1;
    } else {
      copy_word(shared_address(scale), first + piece * step);
    }
  }
}

// Each 16 of these threads take a strand at a time.
template <typename Math>
__device__ void note_strands(const Arguments& arguments, const Share& share, unsigned thread, int threads) {
  const Phase& phase = arguments.phases[share.gemm()];
  const Gemm& gemm = arguments.gemms[share.gemm()];
  const Routing& routing = shared_state().routing;
  const int own_row = thread % kStrandRows;
  if constexpr (Math::kHasGroups)
    fetch_group_terms<typename Math::Weights>(arguments, share, thread, threads);
#pragma unroll 1
  for (int index = thread / kStrandRows; index < share.strands(); index += threads / kStrandRows) {
    const Strand strand = share[index];
    const Matrices& matrices = strand.half == 0 ? gemm.gate : gemm.up;
    const int expert = routing.experts[strand.row];
    const int slot = routing.slots[strand.row];
    const int token = slot / arguments.top_k;
    const int output = min(strand.first_output + own_row, gemm.width - 1);
    if constexpr (Math::kTakesFp8) fetch_scales(phase, matrices, expert, output, index);
    StrandNote note{arguments.copies_x ? strand.row : token, index * kStrandRows, Math::kFactor, 1};
    if (share.gemm() == 1) {
      note.input_row = strand.row;
      note.first_result = (slot + token) * arguments.block_columns.value() + strand.first_output -
                          share.first_unit() * kStrandRows;
    }
    if constexpr (Math::kFactor != 1) note.factor *= matrices.global_scale(expert);
    if (gemm.weighs) note.routing_weight = routing_weight(arguments.slots, slot);
    find(phase.results)[note.first_result + own_row] =
        matrices.bias == nullptr ? kNothing : read_bias(matrices, expert, output);
    if (own_row == 0) find(phase.notes)[index] = note;
  }
  if constexpr (Math::kTakesFp8) {
    commit_copies();
    wait_for_copies<0>();
  }
}

// A warp writes the weights of all terms of y, and the terms that no strand makes.
template <typename T>
__device__ void note_other_terms(const Arguments& arguments) {
  SharedState& shared = shared_state();
  const Routing& routing = shared.routing;
  const int top_k = arguments.top_k.value();
  const int columns = arguments.block_columns.value();
  const auto copy_term = [&](int term, const void* matrix, std::int64_t row_start) {
#pragma unroll 1
    for (int index = lane_index(); index < columns; index += kWarpSize) {
      const int column = shared.arrival * columns + index;
      find(arguments.phases[1].results)[term * columns + index] =
          matrix != nullptr && column < arguments.gemms[1].width
              ? static_cast<float>(static_cast<const T*>(matrix)[row_start + column])
              : kNothing;
    }
  };

  const int own = lane_index();
  if (own < arguments.slots.count) {
    const bool live = (routing.live_slots >> own & 1) != 0;
    const bool counts = live || (routing.identity_slots >> own & 1) != 0;
    shared.term_weights[own + own / arguments.top_k] = !counts ? 0
                                                       : live && arguments.gemms[0].weighs
                                                           ? 1
                                                           : routing_weight(arguments.slots, own);
  }
  if (own < arguments.tokens) shared.term_weights[own * (top_k + 1) + top_k] = 1;
#pragma unroll 1
  for (int slot = 0; slot < arguments.slots.count; ++slot) {
    if ((routing.live_slots >> slot & 1) != 0) continue;
    const int token = slot / arguments.top_k;
    copy_term(slot + token, (routing.identity_slots >> slot & 1) != 0 ? arguments.gemms[0].input : nullptr,
              token * arguments.gemms[0].input_stride);
  }
#pragma unroll 1
  for (int token = 0; token < arguments.tokens; ++token)
    copy_term(token * (top_k + 1) + top_k, arguments.gemms[1].addend,
              token * arguments.gemms[1].addend_stride);
}

// The warp that has a strand's sums calls it.
template <typename Math>
__device__ void store_strand(const Phase& phase, int strand, const StrandNote& note, bool rounds,
                             const float (&sums)[4]) {
  using T = typename Math::Type;
  const int upper = lane_index() % 4;
  if (upper > 1) return;
  const int row = lane_index() / 4 + 8 * upper;
  float& result = find(phase.results)[note.first_result + row];
  const float factor = Math::kTakesFp8 && phase.has_row_scales
                           ? find(phase.row_scales)[strand * kStrandRows + row]
                           : note.factor;
  const float sum = upper == 0 ? sums[0] : sums[2];
  const float value = __fadd_rn(__fmul_rn(__fmul_rn(sum, factor), note.routing_weight), result);
  result = rounds ? static_cast<float>(static_cast<T>(value)) : value;
}

// The helpers sum the terms in the order of the combine kernel. They wait for those only once all else is
// ready.
template <typename T>
__device__ void write_y(const Arguments& arguments) {
  constexpr int kBatch = 9;
  const SharedState& shared = shared_state();
  const Gemm& gemm = arguments.gemms[1];
  const int terms = arguments.top_k.value() + 1;
  const int columns = arguments.block_columns.value();
#pragma unroll 1
  for (int index = threadIdx.x - kMultipliers;; index += kHelpers) {
    const int token = index / arguments.block_columns;
    const int own = index - token * columns;
    const int column = shared.arrival * columns + own;
    const float* const weights = shared.term_weights + token * terms;
    const float* const values = find(arguments.phases[1].results) + token * terms * columns + own;
    T* const result = static_cast<T*>(gemm.output) + token * gemm.output_stride + column;
    if (index < kHelpers) Multiplied::join();
    if (token >= arguments.tokens) return;
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < terms; first += kBatch) {
#pragma unroll
      for (int term = first; term < first + kBatch; ++term) {
        const bool present = term < terms;
        sum = fmaf(present ? weights[term] : 0, present ? values[term * columns] : kNothing, sum);
      }
    }
    if (column < gemm.width) *result = static_cast<T>(sum);
  }
}

}  // namespace moekit::cuda::decode::strand
