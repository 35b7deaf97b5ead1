#include "cuda/training/weight_products.h"

#include <algorithm>

#include "cuda/training/expand.h"

namespace moekit::cuda::training {
namespace {

// Room for expanded matrices, unless one expert needs more. Quantised weights always come this way, and each
// group of experts ends on a partial wave of tiles. Plain ones rarely do.
constexpr std::int64_t kQuantizedBudget = std::int64_t{512} << 20;
constexpr std::int64_t kPlainBudget = std::int64_t{64} << 20;

// The matrices as one tensor, or a view that is not given.
TensorView whole(const WeightMatrices& weights) {
  if (weights.order.parts == 1) return weights.parts[0].weight;
  return joined(weights.parts[0].weight, weights.parts[1].weight, weights.order);
}

bool runs_along_inputs(const Projection& projection) {
  const WeightLayout layout = layout_of({}, projection);
  return layout == WeightLayout::rows || layout == WeightLayout::records;
}

}  // namespace

WeightProducts::Workspace WeightProducts::lay_out(Arena& arena, const LayerSpec& spec, std::int64_t tokens,
                                                  int max_rank) {
  const std::int64_t expert_bytes =
      std::int64_t{spec->hidden} * spec->inter * (spec->activation.gated() ? 2 : 1) * size_of(spec.io_type());
  const std::int64_t budget = is_quantized(spec->format) ? kQuantizedBudget : kPlainBudget;
  const auto experts = static_cast<int>(std::clamp<std::int64_t>(budget / expert_bytes, 1, spec->experts));
  return {.tiles = {.tiles = arena.take<TokenTile>(
                        most_token_tiles(spec->experts, tokens * spec->top_k, kTileRowStep)),
                    .count = arena.take<int>(1)},
          .expanded = arena.take(experts * expert_bytes),
          .experts = experts,
          .adapter = Extender::take_room(arena, spec, max_rank)};
}

bool WeightProducts::reads_in_place(const WeightMatrices& weights) const {
  if (is_quantized(weights.format)) return false;
  const TensorView matrices = whole(weights);
  return matrices.given() &&
         (kernel_.family == Family::simt || layout_of({}, {matrices}) != WeightLayout::irregular);
}

WeightLayout WeightProducts::layout_for(const WeightMatrices& weights) const {
  return reads_in_place(weights) ? layout_of({}, {whole(weights).transposed(1, 2)}) : WeightLayout::columns;
}

void WeightProducts::multiply(const Rows& gradient, const WeightMatrices& weights,
                              const ProductExtras& extras, void* result) const {
  if (sorted_.slots.count == 0) return;
  LayerGemms work{.slots = sorted_.slots, .tiles = sorted_.tiles, .derivative = extras.derivative};
  Gemm& gemm = work.gemms[1];
  gemm = {.layout = layout_for(weights),
          .format = format_of(gradient.type),
          .depth = gradient.width,
          .width = weights.inputs,
          .input = gradient.data,
          .input_stride = gradient.stride,
          .input_type = gradient.type,
          .input_row = gradient.by_token ? InputRow::token : InputRow::sorted,
          .output = result,
          .output_stride = weights.inputs,
          .output_type = gradient.type,
          .taps = extras.taps};
  if (extras.a.given()) {
    work.extension = Extender(sorted_, workspace_.adapter, stream_)
                         .extension(extras.thin, {}, extras.a.transposed(1, 2), gemm.layout);
  }
  const auto multiply_by = [&](const TensorView& matrices) {
    gemm.up = Matrices::of({matrices.transposed(1, 2)});
    gemm.experts = static_cast<int>(matrices.shape[0]);
    kernel_.executor->multiply(kernel_.tactic, *kernel_.typical_weights, work, stream_);
  };
  if (reads_in_place(weights)) return multiply_by(whole(weights));

  const int experts = sorted_.experts();
  const int group = ceil_div(experts, ceil_div(experts, workspace_.experts));
  Expansion expansion{
      .sorted = sorted_,
      .parts = {Matrices::of(weights.parts[0]), Matrices::of(weights.parts[1])},
      .order = weights.order,
      .format = weights.format,
      .inputs = weights.inputs,
      .regular =
          std::all_of(weights.parts.begin(), weights.parts.begin() + weights.order.parts, runs_along_inputs),
      .first_expert = 0,
      .result = {},
      .tiles = {workspace_.tiles.tiles, workspace_.tiles.count, sorted_.tiles.slots, sorted_.tiles.capacity}};
  work.tiles = expansion.tiles;
  for (; expansion.first_expert < experts; expansion.first_expert += group) {
    const int count = std::min(group, experts - expansion.first_expert);
    expansion.result = {workspace_.expanded, gradient.type, {count, weights.order.outputs(), weights.inputs}};
    expand(expansion, stream_);
    multiply_by(expansion.result);
    if (!extras.a.given()) continue;
    // The tiles number each group's experts from 0.
    Matrices& adapter = work.extension.up;
    adapter.weight = static_cast<const std::uint16_t*>(adapter.weight) + count * adapter.expert_stride;
  }
}

}  // namespace moekit::cuda::training
