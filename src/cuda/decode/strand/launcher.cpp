#include "cuda/decode/strand/launcher.h"

#include "cuda/runtime.h"
#include "cuda/sm90/fp8_cores.h"

namespace moekit::cuda::decode::strand {
namespace {

// With and without room for a second block on the multiprocessor.
constexpr int kHalfSharedBytes = 113 * 1024;
constexpr int kAllSharedBytes = 227 * 1024;
constexpr int kLeastStages = 4;
// Fp8Math reads up to two stages' worth of pieces past the end of an array.
constexpr int kSpareBytes = 1024;
constexpr int kMailWords = 2 * kMailBytes / sizeof(unsigned);

bool has_exponent_words(const Gemm& gemm) {
  const auto in_words = [](const Strided& scales) {
    const auto address = reinterpret_cast<std::intptr_t>(scales.data);
    return scales.column_stride == 1 && (address | scales.expert_stride | scales.row_stride) % 4 == 0;
  };
  return gemm.format == Format::mxfp8 && gemm.depth % kGroupInputs == 0 &&
         in_words(gemm.matrices_of_half(0).scales) && in_words(gemm.up.scales);
}

}  // namespace

bool has_groups(const LayerSpec& spec) {
  return spec->format == Format::int4 || (weight_bits(spec->format) == 8 && !sm90::has_fp8_operands(spec));
}

Refusal format_refusal(const LayerSpec& spec) {
  const bool expands = spec->input_format == InputFormat::plain &&
                       (spec->format != Format::mxfp4 || spec.io_type() == DType::bf16);
  if (expands || sm90::has_fp8_operands(spec)) return std::nullopt;
  return "it has no kernel for these formats";
}

Launcher::Launcher(const LayerSpec& spec, Device device)
    : spec_(spec),
      blocks_(std::min(device_info(device.index).multiprocessors, kMostBlocks)),
      memory_(device.index, kMailWords + 1) {}

Refusal Launcher::refusal(const ExpertWeights& weights, std::int64_t tokens) const {
  const std::int64_t slots = tokens * spec_->top_k;
  if (slots > kMostSlots) return "it takes at most 32 slots (tokens times top_k)";
  if (sm90::has_fp8_operands(spec_) && !sm90::suits_fp8_cores(spec_, weights))
    return "each scale must serve a whole row, or 16 rows or more by 128 inputs";
  for (const Projection* projection : {&weights.up, &weights.down}) {
    const ScaleGrid& grid = projection->grid;
    if (has_groups(spec_) && spec_->format != Format::mxfp8 &&
        (grid.columns | grid.column_offset) % kGroupInputs != 0)
      return "blocks of scales must start at multiples of 128 inputs";
  }
  Arguments arguments;
  lay_out(static_cast<int>(tokens), arguments);
  if (slots * round_up(spec_->inter, kStrandRows) * 2 > kMailBytes || arguments.stages < kLeastStages)
    return "a block's inputs would not fit in its shared memory";
  return std::nullopt;
}

void Launcher::lay_out(int tokens, Arguments& arguments) const {
  const int bits = weight_bits(spec_->format);
  const bool fp8 = sm90::has_fp8_operands(spec_);
  const int slots = tokens * spec_->top_k;
  const int gates = spec_->activation.gated() ? 1 : 0;
  const int first_strands = ceil_div(slots * ceil_div(spec_->inter, kStrandRows), blocks_) << gates;
  const int second_units = ceil_div(ceil_div(spec_->hidden, kStrandRows), blocks_);
  const std::array depths = {spec_->hidden, spec_->inter};
  const std::array strands = {first_strands, second_units * slots};
  const std::array result_units = {first_strands, second_units * (slots + tokens)};
  const std::array pieces = {ceil_div(depths[0], box_depth(bits)), ceil_div(depths[1], box_depth(bits))};
  const int input_pieces = std::max(
      (spec_->input_format == InputFormat::fp8_static ? slots : tokens) * pieces[0], slots * pieces[1]);

  // The arrays lie at the end, and the ring takes what they leave.
  int bytes = 0;
  const auto for_each_array = [&](auto visit) {
    visit(arguments.inputs, input_pieces * box_depth(bits) * (fp8 ? 1 : 2));
    visit(arguments.input_scales, fp8 ? input_pieces : 0);
    for (int gemm = 0; gemm < 2; ++gemm) {
      Phase& phase = arguments.phases.at(gemm);
      visit(phase.notes, strands.at(gemm));
      visit(phase.results, result_units.at(gemm) * kStrandRows);
      visit(phase.weight_scales, fp8 ? strands.at(gemm) * pieces.at(gemm) : 0);
      visit(phase.group_terms, has_groups(spec_)
                                   ? strands.at(gemm) * pieces.at(gemm) * groups_per_piece(bits) * kStrandRows
                                   : 0);
      visit(phase.row_scales, fp8 ? strands.at(gemm) * kStrandRows : 0);
    }
  };
  const auto take = [&]<typename T>(SharedArray<T>& array, int count) {
    array.offset = bytes;
    bytes += round_up(count * static_cast<int>(sizeof(T)), kVectorBytes);
  };
  for_each_array(take);
  const int stage_bytes = kPlaces * piece_bytes(spec_->format);
  const auto stages_in = [&](int limit) {
    return std::min((limit - kFixedBytes - bytes - kSpareBytes) / stage_bytes, kMostStages);
  };
  // A long ring keeps the weights coming through the hand-over. Short layers gain more from an early start.
  const double weight_bytes = (2.0 + gates) * slots * spec_->hidden * spec_->inter * bits / 8;
  const bool long_ring = bits == 16 || weight_bytes > 100e6 || stages_in(kHalfSharedBytes) < kLeastStages;
  arguments.stages = stages_in(long_ring ? kAllSharedBytes : kHalfSharedBytes);
  bytes = kFixedBytes + arguments.stages * stage_bytes;
  for_each_array(take);

  arguments.shared_bytes = bytes + kSpareBytes;
  arguments.tokens = tokens;
  arguments.gates = gates;
  arguments.block_columns = FastDivisor(second_units * kStrandRows);
  for (int gemm = 0; gemm < 2; ++gemm) {
    Phase& phase = arguments.phases.at(gemm);
    phase.strands = FastDivisor(ceil_div(depths.at(1 - gemm), kStrandRows));
    phase.pieces = pieces.at(gemm);
    if (has_groups(spec_)) phase.groups = FastDivisor(phase.pieces * groups_per_piece(bits));
    // Half as many strands read twice as much of each row at a time, but take twice the rounds.
    const bool long_reads = phase.pieces > 4 && (bits > 4 || arguments.splits_strands);
    phase.round_strands = long_reads ? kPlaces / 2 : kPlaces;
    phase.row_chunks = FastDivisor(phase.pieces * box_depth(bits) / 8);
  }
  // The best on the H100. GEMM 2's are fewer, since its inputs queue behind them.
  arguments.phases[0].stages_in_flight = bits == 4 ? 3 : 4;
  arguments.phases[1].stages_in_flight = bits == 8 && !long_ring ? 2 : 3;
}

void Launcher::run(const LayerGemms& work, bool splits_strands, void* stream) const {
  const Batch& batch = *work.batch;
  Arguments arguments{.turnstile = memory_.data() + kMailWords,
                      .mail = memory_.data(),
                      .slots = work.slots,
                      .identity_ids = spec_->identity_ids,
                      .top_k = FastDivisor(spec_->top_k),
                      .blocks = FastDivisor(blocks_),
                      .input_format = spec_->input_format,
                      .splits_strands = splits_strands,
                      .gemms = work.gemms,
                      .maps = {maps_of(work.gemms[0]), maps_of(work.gemms[1])}};
  lay_out(static_cast<int>(batch.tokens()), arguments);
  for (int index = 0; index < 2; ++index) {
    Phase& phase = arguments.phases.at(index);
    const Gemm& gemm = work.gemms.at(index);
    phase.has_row_scales = !gemm.scales_whole_blocks();
    phase.has_exponent_words = has_exponent_words(gemm);
    if (has_groups(spec_)) {
      phase.scale_inputs = FastDivisor(gemm.up.grid.columns);
      phase.scale_span = gemm.scale_span();
      phase.depth = gemm.depth;
    }
    if (spec_->input_format == InputFormat::fp8_static)
      phase.static_scales = work.passes.at(index).static_scale;
  }
  arguments.copies_x = work.passes[0].rows == InputRow::slot;
  auto& [first, second] = arguments.gemms;
  first.gate = first.matrices_of_half(0);
  first.input = batch.x.data;
  first.input_stride = batch.x.strides[0];
  second.gate = second.up;
  second.input_stride = round_up(spec_->inter, kStrandRows);
  second.output = batch.y.data;
  second.output_stride = batch.y.strides[0];
  second.addend = batch.addend.given() ? batch.addend.data : nullptr;
  second.addend_stride = batch.addend.strides[0];
  launch(arguments, stream);
}

}  // namespace moekit::cuda::decode::strand
