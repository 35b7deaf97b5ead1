#include "cuda/executor.h"

#include "cuda/api.h"
#include "cuda/combine.h"
#include "cuda/sort.h"
#include "layer/arena.h"

namespace moekit::cuda {
namespace {

struct Workspace {
  TokenTiles tiles;
  int* positions;
  int* sort_scratch;
  void* intermediate;  // [slots, inter]
  void* expert_rows;   // [slots, hidden]
};

Workspace lay_out(Arena& arena, const LayerSpec& spec, std::int64_t tokens) {
  const std::int64_t slots = tokens * spec->top_k;
  const std::int64_t column_bytes = slots * size_of(spec.io_type());
  return {.tiles = {.tiles = arena.take<TokenTile>(most_token_tiles(spec->experts, slots, kTileRowStep)),
                    .count = arena.take<int>(1),
                    .slots = arena.take<int>(slots)},
          .positions = arena.take<int>(slots),
          .sort_scratch = arena.take<int>(sort_scratch_ints(spec->experts, slots)),
          .intermediate = arena.take(column_bytes * spec->inter),
          .expert_rows = arena.take(column_bytes * spec->hidden)};
}

Gemm first_gemm(const LayerSpec& spec, const ExpertWeights& weights, const TensorView& x, void* output) {
  return {.gate = Matrices::of(weights.gate),
          .up = Matrices::of(weights.up),
          .activation = spec->activation,
          .layout = layout_of(weights.gate.weight, weights.up.weight),
          .experts = spec->experts,
          .depth = spec->hidden,
          .width = spec->inter,
          .input = x.data,
          .input_stride = x.strides[0],
          .input_type = x.dtype,
          .gathers = true,
          .weighs = spec->weight_on_input,
          .output = output,
          .output_stride = spec->inter,
          .output_type = spec.io_type()};
}

Gemm second_gemm(const LayerSpec& spec, const Projection& down, const Workspace& workspace) {
  return {.up = Matrices::of(down),
          .layout = layout_of({}, down.weight),
          .experts = spec->experts,
          .depth = spec->inter,
          .width = spec->hidden,
          .input = workspace.intermediate,
          .input_stride = spec->inter,
          .input_type = spec.io_type(),
          .output = workspace.expert_rows,
          .output_stride = spec->hidden,
          .output_type = spec.io_type()};
}

}  // namespace

std::size_t GpuExecutor::workspace_bytes(std::int64_t tokens) const {
  Arena arena;
  lay_out(arena, spec_, tokens);
  return arena.bytes();
}

double GpuExecutor::rows_per_expert(const Batch& batch) const {
  return std::max(1.0, static_cast<double>(batch.tokens() * spec_->top_k) / spec_->experts);
}

void GpuExecutor::run(int tactic, const ExpertWeights& weights, const Batch& batch,
                      const Execution& execution) const {
  const DeviceGuard guard(device_index_);
  Arena arena(execution.workspace);
  const Workspace workspace = lay_out(arena, spec_, batch.tokens());
  LayerGemms gemms{
      .first = first_gemm(spec_, weights, batch.x, workspace.intermediate),
      .second = second_gemm(spec_, weights.down, workspace),
      .slots = Slots::of({spec_->first_expert, spec_->experts}, batch.topk_ids, batch.topk_weights),
      .tiles = {}};
  ExpertRows rows{.data = workspace.expert_rows};
  if (sorts_for_itself(tactic, gemms.slots.count)) {
    gemms.second.scatters = true;
  } else {
    gemms.tiles = workspace.tiles;
    rows.positions = workspace.positions;
    sort_slots(gemms.slots,
               {.positions = workspace.positions, .rows = gemms.tiles, .tile_rows = tile_rows(tactic)},
               workspace.sort_scratch, execution.stream);
  }
  gemms.tiles.capacity = most_token_tiles(spec_->experts, gemms.slots.count, tile_rows(tactic));
  multiply(tactic, gemms, execution.stream);
  combine(spec_, batch, gemms.slots, rows, execution.stream);
}

}  // namespace moekit::cuda
