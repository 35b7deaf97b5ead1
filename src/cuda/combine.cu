#include "cuda/combine.h"

#include "cuda/element.cuh"
#include "cuda/launch.h"
#include "cuda/layouts.h"
#include "layer/integer.h"

namespace moekit::cuda {
namespace {

constexpr int kWarps = 4;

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
  int blocks_per_token;
  bool weight_on_input;
};

// A warp sums 32·kCount columns of one token. Lane j looks up slot j for all of them.
template <typename T, int kCount>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    combine_kernel(const __grid_constant__ CombineArguments arguments) {
  using Vector = Packed<T, kCount>;
  constexpr int kInFlight = 8;
  const Slots& slots = arguments.slots;
  const int lane = threadIdx.x % kWarpSize;
  const int token = blockIdx.x / arguments.blocks_per_token;
  const int column = (blockIdx.x % arguments.blocks_per_token * blockDim.x + threadIdx.x) * kCount;
  const bool in_range = column < arguments.hidden;
  const int slot = token * slots.top_k + lane;

  bool live = false;
  const T* source = nullptr;
  float weight = 0;
  if (lane < slots.top_k) {
    weight = load_float(slots.weights, slots.weights_type, slots.index_of(slot, slots.weights_stride));
    live = slots.expert_of(slot) >= 0;
    if (live && arguments.weight_on_input) weight = 1;
    if (slots.place_in(arguments.identity_ids, slot) >= 0) {
      source = static_cast<const T*>(arguments.x) + token * arguments.x_stride;
    }
  }
  wait_for_previous_kernel();
  if (live) {
    const std::int64_t row = arguments.rows.positions == nullptr ? slot : arguments.rows.positions[slot];
    source = static_cast<const T*>(arguments.rows.data) + row * arguments.hidden;
  }
  const unsigned present = __ballot_sync(kWholeWarp, source != nullptr);

  float sums[kCount] = {};
  for (int first = 0; first < slots.top_k; first += kInFlight) {
    Vector rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto* row = reinterpret_cast<const T*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<std::uint64_t>(source), first + i));
      __builtin_assume(__isGlobal(row));
      if (in_range && (present >> (first + i) & 1) != 0)
        rows[i] = *reinterpret_cast<const Vector*>(row + column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float factor = __shfl_sync(kWholeWarp, weight, first + i);
      if (!in_range || (present >> (first + i) & 1) == 0) continue;
#pragma unroll
      for (int j = 0; j < kCount; ++j) sums[j] = fmaf(factor, static_cast<float>(rows[i].values[j]), sums[j]);
    }
  }
  if (!in_range) return;
  if (arguments.addend != nullptr) {
    const Vector addend = *reinterpret_cast<const Vector*>(static_cast<const T*>(arguments.addend) +
                                                           token * arguments.addend_stride + column);
#pragma unroll
    for (int j = 0; j < kCount; ++j) sums[j] += static_cast<float>(addend.values[j]);
  }
  write_rounded(static_cast<T*>(arguments.y) + token * arguments.y_stride + column, sums);
}

template <typename T, int kCount>
void launch(CombineArguments arguments, void* stream) {
  constexpr int kThreads = kWarps * kWarpSize;
  arguments.blocks_per_token = ceil_div(arguments.hidden, kThreads * kCount);
  launch_chained(combine_kernel<T, kCount>,
                 {std::int64_t{arguments.tokens} * arguments.blocks_per_token, kThreads}, arguments, stream);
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
                                   .weight_on_input = spec->weight_on_input};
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
