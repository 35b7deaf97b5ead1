#include "cuda/decode/split/launcher.h"

#include "cuda/runtime.h"

namespace moekit::cuda::decode::split {
namespace {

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

}  // namespace

Launcher::Launcher(const LayerSpec& spec, Device device)
    : spec_(spec),
      blocks_(device_info(device.index).multiprocessors),
      counters_(device.index, std::size_t{2} * blocks_) {}

int Launcher::tile_rows(std::int64_t tokens) const {
  const std::int64_t slots = tokens * spec_->top_k;
  if (slots > kMostSlots) return 0;
  const auto fit = [&](int depth, int parts) {
    const std::int64_t units = ceil_div(slots * parts, blocks_);
    const std::int64_t tiles = std::max<std::int64_t>(std::min(ceil_div(units - 1, parts) + 1, slots), 1);
    return static_cast<int>(kInputBytes / Phase{.padded_depth = round_up(depth, kPassChunk)}.row_bytes() /
                            tiles);
  };
  return std::min(
      {fit(spec_->hidden, ceil_div(spec_->inter, spec_->activation.gated() ? kHalfRows : kUnitRows)),
       fit(spec_->inter, ceil_div(spec_->hidden, kUnitRows)), kMostTileRows});
}

Refusal Launcher::refusal(std::int64_t tokens) const {
  if (tokens * spec_->top_k > kMostSlots) return "it takes at most 256 slots (tokens times top_k)";
  if (tile_rows(tokens) == 0) return "a block's inputs would not fit in its shared memory";
  return std::nullopt;
}

void Launcher::run(const LayerGemms& work, void* stream) const {
  const Arguments arguments{.slots = work.slots,
                            .tile_rows = tile_rows(work.slots.count / work.slots.top_k),
                            .top_k = FastDivisor(work.slots.top_k),
                            .blocks = FastDivisor(blocks_),
                            .started = counters_.data(),
                            .finished = counters_.data() + blocks_,
                            .phases = {phase_of(work.gemms[0], work.passes[0], InputRow::token),
                                       phase_of(work.gemms[1], work.passes[1], InputRow::sorted)},
                            .maps = {maps_of(work.gemms[0]), maps_of(work.gemms[1])}};
  if (is_four_bit(spec_->format)) return launch_four_bits(arguments, stream);
  if (is_quantized(spec_->format)) return launch_eight_bits(arguments, stream);
  launch_dense(arguments, stream);
}

}  // namespace moekit::cuda::decode::split
