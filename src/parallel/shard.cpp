#include <algorithm>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/integer.h"
#include "layer/projection.h"
#include "moekit/parallel.h"
#include "parallel/even_runs.h"

namespace moekit {
namespace {

// No MX or NVFP4 block is ever cut, and the fast kernels get the multiples of 8 that they need.
constexpr int kInterStep = 32;

// `dim` is 1 for the outputs, and 2 for the inputs.
Projection cut_matrices(Projection projection, Format format, int dim, int first, int count) {
  if (projection.packing != Packing::plain) {
    fail("packed weights cannot be cut along inter: cut the plain ones, and pack the shard");
  }
  const auto stored = [&](int size) { return dim == 2 ? stored_columns(format, size) : size; };
  projection.weight = projection.weight.slice(dim, stored(first), stored(count));
  if (dim == 1) projection.bias = projection.bias.slice(1, first, count);

  ScaleGrid& grid = projection.grid;
  const int block = dim == 1 ? grid.rows : grid.columns;
  if (!projection.scales.given() || block == ScaleGrid::kWhole) return projection;
  int& offset = dim == 1 ? grid.row_offset : grid.column_offset;
  const int start = first + offset;
  offset = start % block;
  for (TensorView* blocks : {&projection.scales, &projection.zero_points}) {
    *blocks = blocks->slice(dim, start / block, ceil_div(offset + count, block));
  }
  return projection;
}

}  // namespace

Shard::Shard(const LayerSpec& whole, const ShardPlace& place) : whole_(whole), spec_(whole) {
  check_range("tp", place.tp, 1, kMaxWidth);
  const int steps = ceil_div(whole->inter, kInterStep);
  if (place.tp > steps) {
    fail("inter is cut at multiples of {}, so {} allows a tp of {}, got {}", kInterStep, whole->inter, steps,
         place.tp);
  }
  if (place.ep < 1 || place.ep > whole->experts) {
    fail("each rank must hold an expert, so {0} experts allow an ep from 1 to {0}, got {1}", whole->experts,
         place.ep);
  }
  check_range("the rank", place.rank, 0, std::int64_t{place.tp} * place.ep - 1);

  const parallel::EvenRuns experts{whole->experts, place.ep};
  const parallel::EvenRuns slices{steps, place.tp};
  const int slice = place.rank % place.tp;
  first_inter_ = static_cast<int>(slices.start(slice)) * kInterStep;
  LayerFields fields = *whole;
  fields.first_expert += static_cast<int>(experts.start(place.rank / place.tp));
  fields.experts = static_cast<int>(experts.length(place.rank / place.tp));
  fields.inter = std::min(static_cast<int>(slices.length(slice)) * kInterStep, whole->inter - first_inter_);
  fields.identity_ids = {};
  spec_ = LayerSpec(fields);
}

ExpertWeights Shard::cut(const ExpertWeights& whole) const {
  check_weights(whole_, whole);
  return cut_inter(slice_experts(whole, spec_->first_expert - whole_->first_expert, spec_->experts));
}

ExpertWeights Shard::cut_expert(const ExpertWeights& expert) const {
  LayerFields one = *whole_;
  one.experts = 1;
  check_weights(LayerSpec(one), expert);
  return cut_inter(expert);
}

ExpertWeights Shard::cut_inter(const ExpertWeights& weights) const {
  const int count = spec_->inter;
  if (count == whole_->inter) return weights;
  if (weights.down_input.order.given()) {
    fail<Unsupported>("down_input has an order, which mixes all of inter, so tp must be 1");
  }
  ExpertWeights part = weights;
  part.gate = cut_matrices(weights.gate, spec_->format, 1, first_inter_, count);
  part.up = cut_matrices(weights.up, spec_->format, 1, first_inter_, count);
  part.down = cut_matrices(weights.down, spec_->format, 2, first_inter_, count);
  part.down_input.pre_scale = weights.down_input.pre_scale.slice(1, first_inter_, count);
  if (first_inter_ > 0) part.down.bias = {};
  return part;
}

}  // namespace moekit
