#include "cuda/executor.h"

#include <cmath>
#include <limits>

#include "cuda/api.h"
#include "cuda/combine.h"
#include "cuda/runtime.h"
#include "cuda/sort.h"
#include "layer/arena.h"
#include "layer/fail.h"

namespace moekit::cuda {
namespace {

bool has_passes(const LayerSpec& spec) {
  return spec->input_format != InputFormat::plain || spec->transforms_inputs;
}

// Whether experts may want different copies of a token.
bool may_pass_each_slot(const LayerSpec& spec) {
  return spec->transforms_inputs || spec->input_format == InputFormat::fp8_static ||
         spec->input_format == InputFormat::nvfp4;
}

int scales_per_row(InputFormat format, int depth) {
  if (format == InputFormat::fp8_block || format == InputFormat::fp8_block_e8m0)
    return ceil_div(depth, kInputBlock);
  return format == InputFormat::plain || format == InputFormat::mxfp8 || format == InputFormat::mxfp4 ? 0 : 1;
}

struct PassResults {
  void* values = nullptr;
  float* scales = nullptr;
};

struct Workspace {
  SortWorkspace sort;
  unsigned* stripe_progress;
  void* intermediate;  // [slots, inter]
  void* expert_rows;   // [slots, hidden]
  std::array<PassResults, 2> passes;
};

Workspace lay_out(Arena& arena, const LayerSpec& spec, std::int64_t tokens) {
  const std::int64_t slots = tokens * spec->top_k;
  const auto matrix = [&](std::int64_t rows, int columns) {
    return arena.take(rows * columns * size_of(spec.io_type()));
  };
  const auto results = [&](std::int64_t rows, int depth) {
    if (!has_passes(spec)) return PassResults{};
    return PassResults{
        matrix(rows, depth),
        arena.take<float>(rows * round_up(scales_per_row(spec->input_format, depth), kScaleRun))};
  };
  return {.sort = SortWorkspace::take(arena, spec->experts, slots),
          .stripe_progress = arena.take<unsigned>(kMostStripes),
          .intermediate = matrix(slots, spec->inter),
          .expert_rows = matrix(slots, spec->hidden),
          .passes = {results(may_pass_each_slot(spec) ? slots : tokens, spec->hidden),
                     results(slots, spec->inter)}};
}

Gemm first_gemm(const LayerSpec& spec, const ExpertWeights& weights, const TensorView& x, void* output) {
  return {.gate = Matrices::of(weights.gate),
          .up = Matrices::of(weights.up),
          .activation = spec->activation,
          .layout = layout_of(weights.gate, weights.up),
          .format = spec->format,
          .experts = spec->experts,
          .depth = spec->hidden,
          .width = spec->inter,
          .input = x.data,
          .input_stride = x.strides[0],
          .input_type = x.dtype,
          .input_row = InputRow::token,
          .weighs = spec->weight_on_input,
          .output = output,
          .output_stride = spec->inter,
          .output_type = spec.io_type()};
}

Gemm second_gemm(const LayerSpec& spec, const Projection& down, const Workspace& workspace) {
  return {.up = Matrices::of(down),
          .layout = layout_of({}, down),
          .format = spec->format,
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

// Puts a pass between `gemm` and its input, if one is needed.
InputPass insert_pass(const LayerSpec& spec, const InputTransform& transform, const PassResults& results,
                      bool writes_fp8, Gemm& gemm) {
  if (spec->input_format == InputFormat::plain && !reshapes(transform)) return {};
  const bool by_expert = reshapes(transform) || (transform.scale.given() && transform.scale.strides[0] != 0);
  const int scale_count = scales_per_row(spec->input_format, gemm.depth);
  const TensorView first_rows(gemm.input, gemm.input_type, {2, gemm.depth}, {gemm.input_stride, 1});
  const InputPass pass{
      .source = gemm.input,
      .source_stride = gemm.input_stride,
      .values = results.values,
      .scales = scale_count == 0 ? nullptr : results.scales,
      .scales_per_row = scale_count,
      .depth = gemm.depth,
      .rows = gemm.input_row == InputRow::token && by_expert ? InputRow::slot : gemm.input_row,
      .format = spec->input_format,
      .source_type = gemm.input_type,
      .writes_fp8 = writes_fp8,
      .reads_vectors =
          size_of(gemm.input_type) == 2 && !transform.order.given() && has_aligned_rows(first_rows),
      .pre_scale_type = transform.pre_scale.dtype,
      .order = Strided::of(transform.order),
      .pre_scale = Strided::of(transform.pre_scale),
      .static_scale = Strided::of(transform.scale)};
  gemm.input = pass.values;
  gemm.input_stride = pass.depth;
  gemm.input_type = writes_fp8 ? DType::fp8_e4m3 : gemm.input_type;
  gemm.input_row = pass.rows;
  gemm.input_scales = pass.scales;
  gemm.input_scales_per_row = scale_count;
  return pass;
}

// Cuts the passes into pieces: short ones while that spreads them over the GPU, and then longer ones.
void cut_passes(LayerGemms& work, std::int64_t tokens, std::int64_t rows_per_tile) {
  constexpr std::int64_t kShortestPieceChunks = 16;
  constexpr std::int64_t kMostPieces = 512;
  const auto pieces = [&](const InputPass& pass, std::int64_t rows, std::int64_t most) {
    if (pass.source == nullptr) return 0;
    // Whoever needs a row's scale reads the whole row.
    if (pass.format == InputFormat::fp8_token) most = std::min(most, ceil_div(rows, 4));
    return static_cast<int>(
        std::min(ceil_div(rows * ceil_div(pass.depth, kPassChunk), kShortestPieceChunks), most));
  };
  auto& [first, second] = work.passes;
  first.row_count = first.rows == InputRow::slot ? work.slots.count : static_cast<int>(tokens);
  first.pieces = pieces(first, first.row_count, kMostPieces);
  second.pieces = pieces(second, rows_per_tile, ceil_div(kMostPieces, work.tiles.capacity));
}

}  // namespace

GpuExecutor::GpuExecutor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
    : spec_(spec), device_index_(device.index) {
  // Kernels count their pieces of work in 32 bits.
  const std::int64_t slots = chunk_tokens * spec->top_k;
  if (slots * ceil_div(spec->hidden + spec->inter, kPassChunk) > std::numeric_limits<std::int32_t>::max()) {
    fail<Unsupported>("chunks of {} tokens are too long for {}; lower chunk_tokens", chunk_tokens,
                      spec.describe());
  }
}

std::size_t GpuExecutor::workspace_bytes(std::int64_t tokens) const {
  Arena arena;
  lay_out(arena, spec_, tokens);
  return arena.bytes();
}

double GpuExecutor::rows_per_expert(const Batch& batch) const {
  return std::max(1.0, static_cast<double>(batch.tokens() * spec_->top_k) / routed_ids(spec_));
}

void GpuExecutor::run_tapped(int tactic, const ExpertWeights& weights, const Batch& batch, const Taps& taps,
                             const Execution& execution) const {
  const DeviceGuard guard(device_index_);
  Arena arena(execution.workspace);
  Workspace workspace = lay_out(arena, spec_, batch.tokens());
  if (taps.intermediate != nullptr) workspace.intermediate = taps.intermediate;
  const auto [tile_rows, own_sort_slots, tile_step] = tiling(tactic, weights);
  LayerGemms work{
      .gemms = {first_gemm(spec_, weights, batch.x, workspace.intermediate),
                second_gemm(spec_, weights.down, workspace)},
      .slots = Slots::of({spec_->first_expert, spec_->experts}, batch.topk_ids, batch.topk_weights),
      .batch = &batch,
      .rows_per_expert = rows_per_expert(batch),
      .skips_second = taps.half == Taps::Half::first,
      .extension = taps.extension};
  work.gemms[0].taps = taps.sums;
  work.gemms[0].taps.wants_activations = taps.intermediate != nullptr;
  const bool sorts_itself = work.slots.count <= own_sort_slots;
  work.gemms[1].scatters = sorts_itself;
  if (!sorts_itself) {
    work.tiles = workspace.sort.tiles;
    work.positions = workspace.sort.positions;
  }
  if (!sorts_itself && !taps.skips_combine && taps.half == Taps::Half::both &&
      takes_stripes(tactic, weights, batch)) {
    const double rows = static_cast<double>(work.slots.count) * spec_->experts / routed_ids(spec_);
    work.stripes = {stripe_columns(spec_, rows, device_info(device_index_).l2_bytes),
                    workspace.stripe_progress};
  }
  work.tiles.capacity = most_token_tiles(spec_->experts, work.slots.count, tile_rows);
  if (has_passes(spec_)) {
    const bool writes_fp8 = product_type(tactic, weights) == DType::fp8_e4m3;
    work.passes = {insert_pass(spec_, weights.gate_up_input, workspace.passes[0], writes_fp8, work.gemms[0]),
                   insert_pass(spec_, weights.down_input, workspace.passes[1], writes_fp8, work.gemms[1])};
    cut_passes(work, batch.tokens(), std::min<std::int64_t>(tile_rows, std::lround(work.rows_per_expert)));
  }

  if (taps.half == Taps::Half::second) {
    work.gemms[0] = {};
  } else if (!sorts_itself) {
    sort_slots(work.slots,
               {.positions = workspace.sort.positions,
                .rows = work.tiles,
                .tile_rows = tile_rows,
                .tile_step = tile_step,
                .stripe_progress = work.stripes.progress},
               workspace.sort.scratch, execution.stream, sort_counters(), block_pass(tactic, work));
  }
  multiply(tactic, weights, work, execution.stream);
  if (taps.skips_combine || work.skips_second || combines(tactic)) return;
  combine(spec_, batch, work.slots,
          {.data = workspace.expert_rows,
           .positions = work.positions,
           .stripes = work.stripes,
           .disposable = true},
          execution.stream);
}

}  // namespace moekit::cuda
