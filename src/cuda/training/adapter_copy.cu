#include "cuda/training/adapter_copy.h"

#include "cuda/launch.h"
#include "cuda/training/vectors.cuh"

namespace moekit::cuda::training {
namespace {

constexpr int kThreads = 256;

struct Copy {
  const int* offsets;
  Strided source;
  MutableTensorView target;
  // Of the source. The target's further ranks get zeros.
  int rank;
};

// A thread takes one output of one expert.
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Copy copy) {
  const MutableTensorView& target = copy.target;
  const auto blocks_per_expert = ceil_div(static_cast<int>(target.shape[1]), kThreads);
  const int expert = blockIdx.x / blocks_per_expert;
  const int output = blockIdx.x % blocks_per_expert * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (output >= target.shape[1] || copy.offsets[expert] == copy.offsets[expert + 1]) return;
  const auto* from = static_cast<const std::uint16_t*>(copy.source.data) + copy.source.index(expert, output);
  auto* to =
      static_cast<std::uint16_t*>(target.data) + expert * target.strides[0] + output * target.strides[1];
  for (int first = 0; first < target.shape[2]; first += kVector) {
    Packed<std::uint16_t, kVector> run{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (first + i < copy.rank) run.values[i] = from[(first + i) * copy.source.column_stride];
    }
    if (target.strides[2] == 1) {
      *reinterpret_cast<decltype(run)*>(to + first) = run;
      continue;
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) to[(first + i) * target.strides[2]] = run.values[i];
  }
}

}  // namespace

void* Extender::take_room(Arena& arena, const LayerSpec& spec, int max_rank) {
  const std::int64_t outputs = std::max(spec->hidden, 2 * spec->inter);
  return arena.take<std::uint16_t>(spec->experts * outputs * round_up(max_rank, kVector));
}

Extension Extender::extension(const Rows& thin, const TensorView& gate, const TensorView& up,
                              WeightLayout layout) const {
  const auto extension_of = [&](const TensorView& own_gate, const TensorView& own_up) {
    return Extension{Matrices::of({own_gate}), Matrices::of({own_up}), static_cast<int>(own_up.shape[2]),
                     thin.data, static_cast<int>(thin.stride)};
  };
  // With one rank, the stride between ranks may be anything.
  if (thin.width > 1 && layout_of({gate}, {up}) == layout) return extension_of(gate, up);

  const PartOrder order{gate.given() ? 2 : 1, static_cast<int>(up.shape[1]),
                        layout == WeightLayout::paired_columns};
  const std::int64_t experts = up.shape[0];
  const std::int64_t rank = round_up(thin.width, kVector);
  const MutableTensorView whole =
      layout == WeightLayout::rows
          ? MutableTensorView(room_, thin.type, {experts, order.outputs(), rank})
          : MutableTensorView(room_, thin.type, {experts, rank, order.outputs()}).transposed(1, 2);
  const auto copy = [&](const TensorView& source, int part) {
    MutableTensorView target = whole.slice(1, order.place_of(part, 0), order.outputs_per_part);
    if (order.interleaved) target.strides[1] *= 2;
    launch_chained(copy_kernel, {experts * ceil_div(order.outputs_per_part, kThreads), kThreads},
                   {sorted_.offsets, Strided::of(source), target, thin.width}, stream_);
    return target;
  };
  return extension_of(gate.given() ? TensorView(copy(gate, 0)) : gate, copy(up, order.parts - 1));
}

}  // namespace moekit::cuda::training
