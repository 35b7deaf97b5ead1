#include "cuda/training/slot_gradients.h"

#include "cuda/launch.h"
#include "cuda/training/slot_gradients.cuh"

namespace moekit::cuda::training {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// A warp takes one row. SwiGLU has a kernel of its own, which needs fewer registers.
template <int kCount, bool kSwiglu>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(const __grid_constant__ ActivationGradient work) {
  const SortedSlots& sorted = work.sorted;
  const int inter = work.order.outputs_per_part;
  const std::int64_t row = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  const int slot = row < sorted.slots.count ? sorted.tiles.slots[row] : -1;
  if (slot < 0) return;
  const float weight = routing_weight(sorted.slots, slot);
  const float output_weight = work.weight_on_input ? 1 : weight;

  float dot = 0;
#pragma unroll 1
  for (int output = threadIdx.x % kWarpSize * kCount; output < inter; output += kWarpSize * kCount) {
    SlotValues<kCount> values;
    load_floats(work.taps.saved, work.type, row * work.taps.stride + output, values.gate);
    load_floats(work.taps.saved, work.type, row * work.taps.stride + work.taps.up_offset + output, values.up);
    if (work.g != nullptr) load_floats(work.g, work.type, row * inter + output, values.g);
    dot = values.differentiate(kSwiglu ? Activation{} : work.activation, output_weight, dot);
    if (work.p != nullptr) store_floats(work.p, work.type, row * inter + output, values.p);
    if (work.dz != nullptr) values.store_parts(work.dz, work.type, work.order, row, output, 1);
    if (work.q != nullptr) values.store_parts(work.q, work.type, work.order, row, output, weight);
  }
  dot = sum_over_lanes(dot);
  if (work.dots != nullptr && threadIdx.x % kWarpSize == 0) work.dots[row] = dot;
}

// A row of a matrix, or of a bias, whose elements may lie apart.
struct Line {
  const void* data;
  std::int64_t first;
  std::int64_t step = 1;
};

template <int kCount>
__device__ float dot_over_warp(Line a, Line b, DType type, int width) {
  float sum = 0;
#pragma unroll 4
  for (int column = threadIdx.x % kWarpSize * kCount; column < width; column += kWarpSize * kCount) {
    float from_a[kCount];
    float from_b[kCount];
    load_floats(a.data, type, a.first + column * a.step, from_a);
    load_floats(b.data, type, b.first + column * b.step, from_b);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum = fmaf(from_a[i], from_b[i], sum);
  }
  return sum_over_lanes(sum);
}

// A warp takes one token, and lane j its slot j.
template <int kCount>
__global__ void __launch_bounds__(kThreads) routing_kernel(const __grid_constant__ RoutingGradient work) {
  const Slots& slots = work.sorted.slots;
  const int lane = threadIdx.x % kWarpSize;
  const int token = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  if (token >= work.dw.shape[0]) return;
  const int slot = token * slots.top_k + lane;
  const bool live = lane < slots.top_k && slots.expert_of(slot) >= 0;
  const bool identity = lane < slots.top_k && slots.place_in(work.identity_ids, slot) >= 0;
  float sum = 0;
  if (live && work.u == nullptr) {
    const float* dots = work.dots + std::int64_t{work.sorted.positions[slot]} * work.dot_parts;
#pragma unroll 4
    for (int part = 0; part < work.dot_parts; ++part) sum += dots[part];
  }

  const Rows& x = work.x;
  unsigned waiting =
      __ballot_sync(kWholeWarp, identity || (live && (work.u != nullptr || work.bias.rank > 0)));
  for (; waiting != 0; waiting &= waiting - 1) {
    const int owner = __ffs(waiting) - 1;
    const int expert = slots.expert_of(slot - lane + owner);
    Line first{work.dy.data, token * work.dy.stride};
    Line second{x.data, token * x.stride};
    if (expert >= 0 && work.u != nullptr) {
      first = {work.u, std::int64_t{work.sorted.positions[slot - lane + owner]} * x.width};
    } else if (expert >= 0) {
      second = {work.bias.data, expert * work.bias.strides[0], work.bias.strides[1]};
    }
    const float dot = dot_over_warp<kCount>(first, second, x.type, x.width);
    if (lane == owner) sum += dot;
  }
  if (lane < slots.top_k) store_float(work.dw.data, work.dw.dtype, token * work.dw.strides[0] + lane, sum);
}

}  // namespace

void differentiate_activation(const ActivationGradient& work, void* stream) {
  auto* kernel = activation_kernel<1, false>;
  if (size_of(work.type) == 2 && work.order.outputs_per_part % kVector == 0) {
    kernel = work.activation.kind == Activation::Kind::swiglu ? activation_kernel<kVector, true>
                                                              : activation_kernel<kVector, false>;
  }
  launch_chained(kernel, {ceil_div(work.sorted.slots.count, kWarps), kThreads}, work, stream);
}

void differentiate_routing_weights(const RoutingGradient& work, void* stream) {
  const TensorView& bias = work.bias;
  const bool vectors = work.x.has_vectors() && work.dy.has_vectors() &&
                       (!bias.given() || (bias.strides[1] == 1 && Rows::of_tokens(bias).has_vectors()));
  launch_chained(vectors ? routing_kernel<kVector> : routing_kernel<1>,
                 {ceil_div(work.dw.shape[0], kWarps), kThreads}, work, stream);
}

}  // namespace moekit::cuda::training
