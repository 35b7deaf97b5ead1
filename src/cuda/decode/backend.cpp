#include <cmath>

#include "cuda/backends.h"
#include "cuda/counters.h"
#include "cuda/decode/arguments.h"
#include "cuda/executor.h"
#include "cuda/packed_layout.h"
#include "cuda/runtime.h"
#include "cuda/sm90/tensor_map.h"

namespace moekit::cuda {
namespace decode {
namespace {

bool is_streamed(WeightLayout layout) {
  return layout == WeightLayout::rows || layout == WeightLayout::records;
}

Phase phase_of(Gemm gemm, const InputPass& pass, InputRow input_row) {
  if (pass.source != nullptr) {
    gemm.input = pass.source;
    gemm.input_stride = pass.source_stride;
    gemm.input_row = input_row;
  }
  gemm.gate = gemm.matrices_of_half(0);
  return {.parts = FastDivisor(gemm.weight_tiles(kUnitRows)),
          .stages = FastDivisor(ceil_div(gemm.depth, stage_depth(is_quantized(gemm.format) ? 8 : 16))),
          .padded_depth = round_up(gemm.depth, kPassChunk),
          .second_half_offset = gemm.activation.gated() ? 0 : kHalfRows,
          .scale_rows = {FastDivisor(gemm.gate.grid.rows), FastDivisor(gemm.up.grid.rows)},
          .scale_columns = FastDivisor(gemm.up.grid.columns),
          .pass = pass,
          .gemm = gemm};
}

WeightMaps maps_of(const Gemm& gemm) {
  constexpr int kSlabs = stage_depth(4) / kRecordDepth;
  WeightMaps maps;
  for (int half = 0; half < 2; ++half) {
    if (half == 1 && !gemm.activation.gated()) {
      maps.values[1] = maps.values[0];
      maps.scales[1] = maps.scales[0];
    } else if (gemm.layout == WeightLayout::rows) {
      maps.values.at(half) = sm90::weight_map(gemm, half, kHalfRows);
    } else {
      maps.values.at(half) = sm90::record_map(gemm, half, sm90::RecordPart::values, kSlabs);
      if (record_scales_per_row(gemm.format) > 0)
        maps.scales.at(half) = sm90::record_map(gemm, half, sm90::RecordPart::scales, kSlabs);
    }
  }
  return maps;
}

struct ExpertLoad {
  double touched = 0;
  double tiles = 0;
};

// The means for an expert that each token takes with this chance.
ExpertLoad expected_load(std::int64_t tokens, double chance, int tile_rows) {
  // The chance of no token must not underflow.
  chance = std::min(chance, 0.9);
  double share = std::pow(1 - chance, tokens);
  ExpertLoad load{.touched = 1 - share};
  for (int rows = 1; rows <= tokens; ++rows) {
    share *= static_cast<double>(tokens - rows + 1) / rows * chance / (1 - chance);
    load.tiles += share * ceil_div(rows, tile_rows);
  }
  return load;
}

class DecodeExecutor final : public GpuExecutor {
 public:
  DecodeExecutor(const LayerSpec& spec, Device device, std::int64_t chunk_tokens)
      : GpuExecutor(spec, device, chunk_tokens),
        blocks_(device_info(device.index).multiprocessors),
        counters_(device.index, std::size_t{2} * blocks_) {}

  [[nodiscard]] Refusal refusal(int /*tactic*/, const ExpertWeights& weights,
                                const Batch& batch) const override {
    if (batch.tokens() * spec()->top_k > kMostSlots) return "it takes at most 256 slots (tokens times top_k)";
    if (tile_rows(batch.tokens()) == 0) return "a block's inputs would not fit in its shared memory";
    if (const Refusal reason = tensor_core_refusal(spec(), weights, batch)) return reason;
    if (!is_streamed(layout_of(weights.gate, weights.up)) || !is_streamed(layout_of({}, weights.down)))
      return "it does not read transposed weights";
    if (reshapes(weights.gate_up_input) || reshapes(weights.down_input))
      return "it does not reorder or pre-scale inputs";
    return std::nullopt;
  }

  [[nodiscard]] int preferred_tactic(const ExpertWeights& /*weights*/, const Batch& batch) const override {
    const int rows = tile_rows(batch.tokens());
    return rows > 0 && saved_us(batch.tokens(), rows) > 0 ? 0 : -1;
  }

  [[nodiscard]] DType product_type(int /*tactic*/, const ExpertWeights& /*weights*/) const override {
    return multiplies_codes(spec()->format, spec()->input_format) ? DType::fp16 : spec().io_type();
  }

  [[nodiscard]] Tiling tiling(int /*tactic*/, const ExpertWeights& /*weights*/) const override {
    return {kTileRowStep, kMostSlots};
  }

  void multiply(int /*tactic*/, const ExpertWeights& /*weights*/, const LayerGemms& work,
                void* stream) const override {
    const Arguments arguments{.slots = work.slots,
                              .tile_rows = tile_rows(work.slots.count / work.slots.top_k),
                              .top_k = FastDivisor(work.slots.top_k),
                              .blocks = FastDivisor(blocks_),
                              .started = counters_.data(),
                              .finished = counters_.data() + blocks_,
                              .phases = {phase_of(work.gemms[0], work.passes[0], InputRow::token),
                                         phase_of(work.gemms[1], work.passes[1], InputRow::sorted)},
                              .maps = {maps_of(work.gemms[0]), maps_of(work.gemms[1])}};
    if (is_four_bit(spec()->format)) return launch_four_bits(arguments, stream);
    if (is_quantized(spec()->format)) return launch_eight_bits(arguments, stream);
    launch_dense(arguments, stream);
  }

 private:
  // The most rows in a tile for which the inputs of any share fit in shared memory. 0 if there are too many.
  [[nodiscard]] int tile_rows(std::int64_t tokens) const {
    const std::int64_t slots = tokens * spec()->top_k;
    if (slots > kMostSlots) return 0;
    const auto fit = [&](int depth, int parts) {
      const std::int64_t units = ceil_div(slots * parts, blocks_);
      const std::int64_t tiles = std::max<std::int64_t>(std::min(ceil_div(units - 1, parts) + 1, slots), 1);
      return static_cast<int>(kInputBytes / Phase{.padded_depth = round_up(depth, kPassChunk)}.row_bytes() /
                              tiles);
    };
    return std::min(
        {fit(spec()->hidden, ceil_div(spec()->inter, spec()->activation.gated() ? kHalfRows : kUnitRows)),
         fit(spec()->inter, ceil_div(spec()->hidden, kUnitRows)), kMostTileRows});
  }

  // This kernel starts and ends sooner than sm90's. But it streams a little slower, and reads an expert's
  // weights again for each of its tiles. The figures are an H100's.
  [[nodiscard]] double saved_us(std::int64_t tokens, int rows) const {
    constexpr double kBytesPerUs = 3.1e6;
    const Format format = spec()->format;
    const int bits = is_four_bit(format) ? 4 : is_quantized(format) ? 8 : 16;
    const double slowdown = bits == 4 ? 1.09 : bits == 8 ? 1.05 : 1.03;
    double head_start_us = 2;
    if (multiplies_codes(format, spec()->input_format) && format != Format::mxfp8) {
      head_start_us += 2;
    } else if (is_quantized(format)) {
      // There, one multiprocessor expands the whole length of a weight row.
      head_start_us += 0.0018 * std::max(spec()->hidden, spec()->inter);
    }
    const ExpertLoad load = expected_load(tokens, static_cast<double>(spec()->top_k) / routed_ids(), rows);
    const double weights =
        (spec()->activation.gated() ? 3.0 : 2.0) * spec()->hidden * spec()->inter * spec()->experts;
    return head_start_us - (load.tiles * slowdown - load.touched) * weights * bits / 8 / kBytesPerUs;
  }

  int blocks_;
  Counters counters_;
};

class DecodeBackend final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "decode"; }
  [[nodiscard]] std::vector<std::string> tactics() const override { return {"split"}; }
  // It needs of the GPU and of the spec just what the sm90 kernel needs.
  [[nodiscard]] std::optional<std::string> refusal(int /*tactic*/, const LayerSpec& spec,
                                                   Device device) const override {
    return sm90_backend().refusal(0, spec, device);
  }
  [[nodiscard]] std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                  std::int64_t chunk_tokens) const override {
    return std::make_unique<DecodeExecutor>(spec, device, chunk_tokens);
  }
};

}  // namespace
}  // namespace decode

const Backend& decode_backend() {
  static const decode::DecodeBackend instance;
  return instance;
}

}  // namespace moekit::cuda
