#include "cuda/sm90/layer_launch.h"

#include <limits>

#include "cuda/sm90/arguments.h"
#include "cuda/sm90/tensor_map.h"

namespace moekit::cuda::sm90 {
namespace {

// The two counters that every block uses have a cache line each.
constexpr std::ptrdiff_t kLineCounters = 32;

// The first pass has gone with the sort, and GEMM 1's epilogue does the second.
void fuse_passes(const BlockPass& done, KernelArguments& arguments) {
  auto& [first, second] = arguments.gemms;
  for (InputPass& pass : arguments.passes) pass.pieces = 0;
  second.input_scales_per_row = arguments.passes[1].scales_per_row =
      round_up(second.input_scales_per_row, kScaleRun);
  if (done.positions != nullptr) first.input_row = InputRow::sorted;
  first.input = done.pass.values;
  first.input_stride = done.values_stride;
  first.input_scales = done.pass.scales;
  first.input_scales_per_row = done.pass.scales_per_row;
}

void describe_tensors(const Shape& shape, KernelArguments& arguments) {
  const int rows = arguments.slots.count;
  for (int index = 0; index < 2; ++index) {
    const Gemm& gemm = arguments.gemms.at(index);
    if (gemm.width == 0 || is_four_bit(gemm.format)) continue;
    auto& maps = arguments.maps.at(index);
    maps[0] = weight_map(gemm, 0, shape.half_rows());
    maps[1] = gemm.loads_two_matrices() ? weight_map(gemm, 1, shape.half_rows()) : maps[0];
    if (!shape.bulk || gemm.input_row != InputRow::sorted) continue;
    arguments.token_maps.at(index) =
        tile_rows_map({gemm.input, gemm.input_type, rows, gemm.depth, gemm.input_stride}, shape.tokens);
  }
  if (!shape.bulk) return;
  const Gemm& second = arguments.gemms[1];
  arguments.result_map = tile_rows_map(
      {second.output, second.output_type, rows, second.width, second.output_stride}, shape.tokens);
}

// Follows describe_tensors, which must see the GEMM's own depth.
void extend(const Shape& shape, const Extension& extension, int index, KernelArguments& arguments) {
  Gemm& gemm = arguments.gemms.at(index);
  Gemm thin = gemm;
  thin.gate = extension.gate;
  thin.up = extension.up;
  thin.depth = extension.depth;
  const int stage_depth = shape.slabs * 64;
  arguments.extension = {
      .maps = {weight_map(thin, 0, shape.half_rows()), weight_map(thin, 1, shape.half_rows())},
      .rows = extension.rows,
      .row_bytes = extension.stride * size_of(gemm.input_type),
      .steps = ceil_div(extension.depth, stage_depth)};
  gemm.depth += arguments.extension.steps * stage_depth;
}

void choose_order(const Shape& shape, int clusters, KernelArguments& arguments) {
  const auto& [first, second] = arguments.gemms;
  const bool thin = (first.width > 0 ? first.width : std::min(second.width, second.depth)) < kWideExpert;
  arguments.thin = thin;
  // A thin expert's pieces all run at once, so a band would only part the tiles that share its weights.
  arguments.band = shape.band;
  if (thin && shape.take_turns) arguments.band = 1;
  if (thin && shape.bulk) arguments.band = 2 / shape.cluster();
  // Long pieces drift apart, until only those with nearly the same ticket meet in L2.
  if (!thin && shape.paired && !is_quantized(second.format)) arguments.band = first.width == 0 ? 3 : 4;
  // Mixing the GEMMs spreads GEMM 2's writes over the launch. Only pairs have been seen to gain by it.
  if (shape.paired && arguments.progress != nullptr)
    arguments.lag = round_up(ceil_div(2 * clusters, arguments.weight_tiles[0]), arguments.band);
  arguments.prefetches = arguments.tiles.tiles != nullptr && arguments.weight_tiles[0] > 0 &&
                         arguments.slots.count >= 2 * first.experts;
}

// For each byte of GEMM 2's weights, the combine reads (an expert's rows / inter) bytes. To keep up, it needs
// about that share of the multiprocessors.
int left_to_combine(const Shape& shape, const LayerGemms& work, int multiprocessors) {
  constexpr double kMargin = 0.04;
  if (work.stripes.columns == 0 || !shape.takes_all_registers()) return 0;
  return static_cast<int>(multiprocessors * (work.rows_per_expert / work.gemms[1].depth + kMargin));
}

// For the first GEMM that the launch runs.
void launch_family(const Launch& launch, Family family, const Gemm& gemm) {
  const DType type = gemm.output_type;
  if (launch.arguments.derivative.dz != nullptr) return launch_derivative(launch, type);
  if (family == Family::fp8) return launch_fp8(launch, type);
  if (family == Family::fp8_fused) return launch_fp8_fused(launch, type);
  switch (gemm.format) {
    case Format::bf16:
      return launch_bf16(launch, is_transposed(gemm.layout));
    case Format::fp16:
      return launch_fp16(launch, is_transposed(gemm.layout));
    case Format::mxfp4:
      return launch_mxfp4(launch, type);
    case Format::nvfp4:
      return launch_nvfp4(launch, type);
    case Format::int4:
      return launch_int4(launch, type);
    case Format::int8:
      return launch_int8(launch, type);
    default:
      return launch_e4m3(launch, type);
  }
}

}  // namespace

std::size_t counters_needed(int experts, std::int64_t most_slots) {
  return 2 * (kLineCounters + most_token_tiles(experts, most_slots, kTileRowStep));
}

BlockPass fused_first_pass(const LayerGemms& work) {
  const auto& [first, second] = work.gemms;
  BlockPass result{.pass = work.passes[0], .values_stride = first.depth};
  result.pass.scales_per_row = round_up(result.pass.scales_per_row, kScaleRun);
  const std::int64_t row_floats = second.output_stride / 2;
  if (first.width >= kWideExpert && work.slots.count >= 256 * first.experts &&
      work.slots.count * row_floats <= std::numeric_limits<std::uint32_t>::max()) {
    // A gather slows the products, so here it pays to write x once for each slot, and load it by
    // TMA. Each row of GEMM 2's output has room for its own input and scales, and is free until they are
    // used.
    result.positions = work.positions;
    result.top_k = work.slots.top_k;
    result.pass.values = second.output;
    result.values_stride = 2 * second.output_stride;
    result.pass.scales = static_cast<float*>(second.output) + first.depth / sizeof(float);
    result.pass.scales_per_row = static_cast<int>(row_floats);
  }
  return result;
}

void launch_layer(const LayerGemms& work, const LaunchSetting& setting) {
  const Shape shape = shape_of(setting.family, setting.tactic);
  KernelArguments arguments{.gemms = work.gemms,
                            .passes = work.passes,
                            .slots = work.slots,
                            .tiles = work.tiles,
                            .stripe_tiles = work.stripes.columns / shape.weight_rows(),
                            .stripe_progress = work.stripes.progress,
                            .next_ticket = setting.counters,
                            .input_progress = setting.counters + kLineCounters,
                            .derivative = work.derivative};
  if (setting.family == Family::fp8_fused) fuse_passes(fused_first_pass(work), arguments);
  describe_tensors(shape, arguments);
  if (work.extension.depth > 0) extend(shape, work.extension, work.skips_second ? 0 : 1, arguments);
  const int multiprocessors = setting.multiprocessors - left_to_combine(shape, work, setting.multiprocessors);
  const auto launch = [&](int first_tiles, int second_tiles, const Gemm& gemm) {
    arguments.weight_tiles = {first_tiles, second_tiles};
    const std::int64_t pieces =
        std::int64_t{work.tiles.capacity} * (first_tiles + second_tiles) + arguments.passes[0].pieces;
    const auto clusters = static_cast<int>(std::min<std::int64_t>(pieces, multiprocessors / shape.cluster()));
    choose_order(shape, clusters, arguments);
    launch_family({arguments, setting.tactic, clusters * shape.cluster(), setting.stream}, setting.family,
                  gemm);
  };
  const auto& [first, second] = work.gemms;
  if (first.width == 0) return launch(0, second.weight_tiles(shape.weight_rows()), second);
  if (work.skips_second) return launch(first.weight_tiles(shape.weight_rows()), 0, first);
  if (is_transposed(first.layout) == is_transposed(second.layout)) {
    arguments.progress = setting.counters + 2 * kLineCounters;
    launch(first.weight_tiles(shape.weight_rows()), second.weight_tiles(shape.weight_rows()), first);
  } else {
    launch(first.weight_tiles(shape.weight_rows()), 0, first);
    launch(0, second.weight_tiles(shape.weight_rows()), second);
  }
}

}  // namespace moekit::cuda::sm90
