#include <fmt/core.h>

#include "cuda/api.h"
#include "cuda/backends.h"
#include "cuda/counters.h"
#include "cuda/executor.h"
#include "cuda/launch.h"
#include "cuda/runtime.h"
#include "cuda/sm90/arguments.h"
#include "cuda/sm90/tensor_map.h"

namespace moekit::cuda {
namespace sm90 {
namespace {

bool is_transposed(WeightLayout layout) {
  return layout == WeightLayout::columns || layout == WeightLayout::paired_columns;
}

bool has_transposed(const ExpertWeights& weights) {
  return is_transposed(layout_of(weights.gate, weights.up)) || is_transposed(layout_of({}, weights.down));
}

// Whether one scale serves each whole row, or each 16 rows by 128 inputs.
bool suits_fp8_cores(const Projection& projection, int depth) {
  const ScaleGrid& grid = projection.grid;
  if (!projection.weight.given() || grid.column_offset % grid.columns + depth <= grid.columns) return true;
  return grid.rows % 16 == 0 && grid.row_offset % 16 == 0 && grid.columns == kInputBlock &&
         grid.column_offset % kInputBlock == 0;
}

Family family_of(const LayerSpec& spec, const ExpertWeights& weights) {
  const Format format = spec->format;
  const InputFormat input = spec->input_format;
  if (!is_quantized(format)) return Family::dense;
  if (format == Format::nvfp4) return Family::expanded;
  if (format == Format::mxfp4) {
    const bool input_blocks = input == InputFormat::fp8_block || input == InputFormat::fp8_block_e8m0;
    return spec.io_type() == DType::bf16 && !input_blocks ? Family::expanded : Family::expanded_groups;
  }
  const bool both_fp8 =
      storage_type(format) == DType::fp8_e4m3 && format != Format::mxfp8 && input != InputFormat::plain;
  return both_fp8 && suits_fp8_cores(weights.gate, spec->hidden) &&
                 suits_fp8_cores(weights.up, spec->hidden) && suits_fp8_cores(weights.down, spec->inter)
             ? Family::fp8
             : Family::expanded_groups;
}

// For the first GEMM that the launch runs.
void launch_family(const Launch& launch, Family family, const Gemm& gemm) {
  const DType type = gemm.output_type;
  if (family == Family::fp8) return launch_fp8(launch, type);
  switch (gemm.format) {
    case Format::bf16:
      return launch_bf16(launch, is_transposed(gemm.layout));
    case Format::fp16:
      return launch_fp16(launch, is_transposed(gemm.layout));
    case Format::mxfp4:
      return launch_mxfp4(launch, type, family);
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

class Sm90Executor final : public GpuExecutor {
 public:
  Sm90Executor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
      : GpuExecutor(spec, device, chunk_tokens),
        multiprocessors_(device_info(device.index).multiprocessors),
        counters_(
            device.index,
            2 * kLineCounters + most_token_tiles(spec->experts, chunk_tokens * spec->top_k, kTileRowStep)) {}

  [[nodiscard]] Refusal refusal(int tactic, const ExpertWeights& weights, const Batch& batch) const override {
    if (const Refusal reason = tensor_core_refusal(spec(), weights, batch)) return reason;
    const Shape shape = shape_of(family_of(spec(), weights), tactic);
    if (!shape.exists()) return "it has no kernel for these formats";
    if (shape.half_rows() < 64 && has_transposed(weights))
      return "its tiles are narrower than a line of transposed weights";
    return std::nullopt;
  }

  [[nodiscard]] int preferred_tactic(const ExpertWeights& weights, const Batch& batch) const override {
    const Family family = family_of(spec(), weights);
    const double rows = rows_per_expert(batch);
    const bool expands = family == Family::expanded || family == Family::expanded_groups;
    if (family == Family::dense ? rows <= 8 && !has_transposed(weights) : batch.tokens() <= 2)
      return kStreamNarrow;
    if (rows <= 20) return kStream;
    if (expands) return family == Family::expanded ? kWide : kMedium;
    return rows <= (family == Family::dense ? 170 : 80) ? kMedium : kWide;
  }

  [[nodiscard]] DType product_type(int /*tactic*/, const ExpertWeights& weights) const override {
    return family_of(spec(), weights) == Family::fp8 ? DType::fp8_e4m3 : spec().io_type();
  }

 private:
  // The two counters that every block uses have a cache line each.
  static constexpr std::ptrdiff_t kLineCounters = 32;

  [[nodiscard]] Tiling tiling(int tactic, const ExpertWeights& weights) const override {
    const Shape shape = shape_of(family_of(spec(), weights), tactic);
    return {shape.tokens, shape.own_sort_slots()};
  }

  void multiply(int tactic, const ExpertWeights& weights, const LayerGemms& work,
                void* stream) const override {
    const Family family = family_of(spec(), weights);
    const Shape shape = shape_of(family, tactic);
    KernelArguments arguments{.gemms = work.gemms,
                              .passes = work.passes,
                              .slots = work.slots,
                              .tiles = work.tiles,
                              .band = shape.band,
                              .next_ticket = counters_.data(),
                              .input_progress = counters_.data() + kLineCounters};
    for (int index = 0; index < 2 && !is_four_bit(spec()->format); ++index) {
      const Gemm& gemm = work.gemms.at(index);
      if (gemm.width == 0) continue;
      auto& maps = arguments.maps.at(index);
      maps[0] = weight_map(gemm, 0, shape.half_rows());
      maps[1] = gemm.loads_two_matrices() ? weight_map(gemm, 1, shape.half_rows()) : maps[0];
    }
    const auto launch = [&](int first_tiles, int second_tiles, const Gemm& gemm) {
      arguments.weight_tiles = {first_tiles, second_tiles};
      const std::int64_t pieces =
          std::int64_t{work.tiles.capacity} * (first_tiles + second_tiles) + work.passes[0].pieces;
      launch_family(
          {arguments, tactic, static_cast<int>(std::min<std::int64_t>(pieces, multiprocessors_)), stream},
          family, gemm);
    };
    const auto& [first, second] = work.gemms;
    if (first.width == 0) return launch(0, second.weight_tiles(shape.weight_rows()), second);
    if (is_transposed(first.layout) == is_transposed(second.layout)) {
      arguments.progress = counters_.data() + 2 * kLineCounters;
      launch(first.weight_tiles(shape.weight_rows()), second.weight_tiles(shape.weight_rows()), first);
    } else {
      launch(first.weight_tiles(shape.weight_rows()), 0, first);
      launch(0, second.weight_tiles(shape.weight_rows()), second);
    }
  }

  int multiprocessors_;
  Counters counters_;
};

class Sm90Backend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "sm90"; }
  [[nodiscard]] std::vector<std::string> tactics() const override {
    return {kTacticNames.begin(), kTacticNames.end()};
  }
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& spec,
                                                   Device device) const override {
    const DeviceInfo& info = device_info(device.index);
    if (info.capability != 90) return fmt::format("it needs a Hopper GPU, not {}", info.name);
    const DeviceGuard guard(device.index);
    if (!runs_sm90_code()) return "the driver is set to load PTX only, and these kernels have none";
    if (spec->transforms_inputs && !is_quantized(spec->format))
      return "it transforms inputs for quantised weights only";
    return tensor_core_refusal(spec);
  }
  // Every tactic sums a row's inputs in order, whatever its tile.
  [[nodiscard]] std::string_view invariant_arithmetic(int /*tactic*/) const override { return "wgmma"; }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<Sm90Executor>(spec, device, chunk_tokens);
  }
};

}  // namespace
}  // namespace sm90

const Backend& sm90_backend() {
  static const sm90::Sm90Backend instance;
  return instance;
}

}  // namespace moekit::cuda
