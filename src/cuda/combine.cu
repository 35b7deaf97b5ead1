#include "cuda/combine.h"

#include "cuda/counters.cuh"
#include "cuda/element.cuh"
#include "cuda/launch.h"
#include "cuda/layouts.h"
#include "cuda/quantizing.cuh"
#include "layer/integer.h"

namespace moekit::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kCacheLineBytes = 128;
// Discarding fewer bytes than this costs more than it saves.
constexpr std::int64_t kLeastDiscardedBytes = 4 << 20;

struct CombineArguments {
  Slots slots;
  ExpertRows rows;
  IdRange identity_ids;
  const void* x;
  const void* addend;
  void* y;
  std::int64_t x_stride;
  std::int64_t addend_stride;
  std::int64_t y_stride;
  int tokens;
  int hidden;
  // A run is the columns that one warp sums.
  unsigned stripe_runs;
  unsigned stripe_blocks;
  bool weight_on_input;
  bool discards;
};

// Blocks wait here beside GEMM 2's, so they must take little from them.
__device__ void wait_for_stripe(const unsigned* progress) {
  constexpr unsigned kPauseNs = 1000;
  while (threadIdx.x == 0 && read_acquiring(progress) < kStripeDone) __nanosleep(kPauseNs);
  __syncthreads();
}

// L2 forgets the line, and does not write it to memory.
__device__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], %1;" ::"l"(line), "n"(kCacheLineBytes) : "memory");
}

// Adjacent values, held as plain bits: nvcc would keep a vector of bf16 in local memory.
template <typename T, int kCount>
class Values {
 public:
  __device__ void load(const T* source) {
    __builtin_assume(__isGlobal(source));
    bits_ = *reinterpret_cast<const decltype(bits_)*>(source);
  }

  [[nodiscard]] __device__ float operator[](int index) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(bits_.values[index]);
    } else {
      const float2 pair = widen_pair<T>(bits_.values[index / 2]);
      return index % 2 == 0 ? pair.x : pair.y;
    }
  }

 private:
  using Word = std::conditional_t<sizeof(T) * kCount == 2, std::uint16_t, std::uint32_t>;

  Packed<Word, sizeof(T) * kCount / sizeof(Word)> bits_{};
};

// What one slot adds to its token.
template <typename T>
struct Term {
  // Null if it adds nothing.
  const T* row = nullptr;
  float weight = 0;
  bool from_expert = false;
};

template <typename T>
__device__ Term<T> term_of(const CombineArguments& arguments, int token, int choice) {
  const Slots& slots = arguments.slots;
  if (choice >= slots.top_k || token >= arguments.tokens) return {};
  const int slot = token * slots.top_k + choice;
  const int* const positions = arguments.rows.positions;
  const std::int64_t row = positions != nullptr ? positions[slot] : slots.expert_of(slot) >= 0 ? slot : -1;
  const float weight =
      load_float(slots.weights, slots.weights_type, slots.index_of(slot, slots.weights_stride));
  if (row >= 0) {
    return {static_cast<const T*>(arguments.rows.data) + row * arguments.hidden,
            arguments.weight_on_input ? 1 : weight, true};
  }
  if (slots.place_in(arguments.identity_ids, slot) < 0) return {};
  return {static_cast<const T*>(arguments.x) + token * arguments.x_stride, weight};
}

// A warp sums 32·kCount columns of one token. Lane j looks up slot j for all of them. It must fit into the
// registers that GEMM 2 leaves.
template <typename T, int kCount>
__global__ void __maxnreg__(64) combine_kernel(const __grid_constant__ CombineArguments arguments) {
  constexpr int kInFlight = 8;
  constexpr int kRunColumns = kWarpSize * kCount;
  const int lane = threadIdx.x % kWarpSize;
  const unsigned stripe = blockIdx.x / arguments.stripe_blocks;
  const unsigned run = blockIdx.x % arguments.stripe_blocks * kWarps + threadIdx.x / kWarpSize;
  const int token = run / arguments.stripe_runs;
  const int first_column = (stripe * arguments.stripe_runs + run % arguments.stripe_runs) * kRunColumns;
  const int column = first_column + lane * kCount;
  const bool in_range = token < arguments.tokens && column < arguments.hidden;
  const Term<T> term = term_of<T>(arguments, token, lane);
  if (blockIdx.x + arguments.stripe_blocks < gridDim.x) {
    wait_for_stripe(arguments.rows.stripes.progress + stripe);
  } else {
    wait_for_previous_kernel();
  }

  const unsigned present = __ballot_sync(kWholeWarp, term.row != nullptr);
  float sums[kCount] = {};
#pragma unroll 1
  for (int first = 0; first < arguments.slots.top_k; first += kInFlight) {
    Values<T, kCount> rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto* row = reinterpret_cast<const T*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<std::uint64_t>(term.row), first + i));
      if (in_range && (present >> (first + i) & 1) != 0) rows[i].load(row + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __shfl_sync(kWholeWarp, term.weight, first + i);
#pragma unroll
      for (int j = 0; j < kCount; ++j) sums[j] = fmaf(weight, rows[i][j], sums[j]);
    }
  }
  if (kCount > 1 && arguments.discards) {
    __syncwarp();
    const int end = term.from_expert ? min(first_column + kRunColumns, arguments.hidden) : 0;
#pragma unroll 1
    for (int line = first_column; line < end; line += kCacheLineBytes / sizeof(T))
      discard_line(term.row + line);
  }
  if (!in_range) return;
  if (arguments.addend != nullptr) {
    Values<T, kCount> addend;
    addend.load(static_cast<const T*>(arguments.addend) + token * arguments.addend_stride + column);
#pragma unroll
    for (int j = 0; j < kCount; ++j) sums[j] += addend[j];
  }
  write_rounded(static_cast<T*>(arguments.y) + token * arguments.y_stride + column, sums);
}

template <typename T, int kCount>
void launch(CombineArguments arguments, void* stream) {
  const int striped = arguments.rows.stripes.columns;
  const int columns = striped > 0 ? striped : arguments.hidden;
  arguments.stripe_runs = ceil_div(columns, kWarpSize * kCount);
  const std::int64_t blocks = ceil_div(std::int64_t{arguments.tokens} * arguments.stripe_runs, kWarps);
  arguments.stripe_blocks = static_cast<unsigned>(blocks);
  launch_chained(combine_kernel<T, kCount>,
                 {blocks * ceil_div(arguments.hidden, columns), kWarps * kWarpSize}, arguments, stream);
}

template <typename T>
void launch(const CombineArguments& arguments, bool aligned, void* stream) {
  if (aligned) {
    launch<T, kVectorBytes / sizeof(T)>(arguments, stream);
  } else {
    launch<T, 1>(arguments, stream);
  }
}

}  // namespace

void combine(const LayerSpec& spec, const Batch& batch, const Slots& slots, const ExpertRows& rows,
             void* stream) {
  const std::int64_t row_bytes = std::int64_t{spec->hidden} * size_of(batch.y.dtype);
  const bool discards =
      rows.disposable && row_bytes % kCacheLineBytes == 0 && slots.count * row_bytes >= kLeastDiscardedBytes;
  const CombineArguments arguments{.slots = slots,
                                   .rows = rows,
                                   .identity_ids = spec->identity_ids,
                                   .x = batch.x.data,
                                   .addend = batch.addend.given() ? batch.addend.data : nullptr,
                                   .y = batch.y.data,
                                   .x_stride = batch.x.strides[0],
                                   .addend_stride = batch.addend.strides[0],
                                   .y_stride = batch.y.strides[0],
                                   .tokens = static_cast<int>(batch.tokens()),
                                   .hidden = spec->hidden,
                                   .weight_on_input = spec->weight_on_input,
                                   .discards = discards};
  const bool aligned = has_aligned_rows(batch.x) && has_aligned_rows(batch.y) &&
                       (!batch.addend.given() || has_aligned_rows(batch.addend));
  if (batch.y.dtype == DType::bf16) {
    launch<__nv_bfloat16>(arguments, aligned, stream);
  } else if (batch.y.dtype == DType::fp16) {
    launch<__half>(arguments, aligned, stream);
  } else {
    launch<float>(arguments, aligned, stream);
  }
}

}  // namespace moekit::cuda
