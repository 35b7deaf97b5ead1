#include "cpu/integer/product.h"

#include <algorithm>

#include "cpu/rows.h"
#include "cpu/scale_reader.h"
#include "layer/integer.h"
#include "layer/scalar.h"

namespace moekit::cpu::integer {
namespace {

// Twice E2M1's values, plus 12.
constexpr std::array<std::uint8_t, 16> kE2M1Levels{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr Levels kMxfp4{kE2M1Levels, 12, 0.5F, 32};
// The unit also makes up for the factor that `to_columns` leaves out.
constexpr Levels kNvfp4{kE2M1Levels, 12, 0.5F * 256, 16};
constexpr Levels kInt4{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, 8, 1, 32};

// Prefetches run a tile ahead, or this far if tiles are small.
constexpr int kLeastBytesAhead = 4096;

const Levels& levels_of(Format format) {
  return format == Format::mxfp4 ? kMxfp4 : format == Format::nvfp4 ? kNvfp4 : kInt4;
}

}  // namespace

std::optional<std::string_view> why_unavailable(Target target) {
  if (const auto reason = cpu::why_unavailable(target)) return reason;
  if (target == Target::baseline) return "it needs AVX2 or AVX-512";
  if (target == Target::avx2) return std::nullopt;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi")) return std::nullopt;
#endif
  return "this processor lacks AVX-512's VNNI or VBMI";
}

std::optional<std::string_view> refusal(const LayerSpec& spec) {
  if (!is_four_bit(spec->format)) return "it takes only 4-bit weights";
  if (spec.io_type() != DType::bf16) return "it takes only bf16 tokens";
  if (spec->input_format != InputFormat::plain || spec->transforms_inputs) {
    return "it neither quantises nor transforms inputs";
  }
  if (spec->hidden % kStep != 0 || spec->inter % kStep != 0)
    return "hidden and inter must be multiples of 64";
  return std::nullopt;
}

std::optional<std::string_view> refusal(const ExpertWeights& weights, Format format) {
  const int block = levels_of(format).block;
  for (const Projection* projection : {&weights.gate, &weights.up, &weights.down}) {
    if (projection->grid.columns % block != 0 || projection->grid.column_offset % block != 0) {
      return "a block of scales must start at a multiple of 32 inputs, or of 16 in nvfp4";
    }
  }
  return std::nullopt;
}

#ifdef __x86_64__

void Multiplier::split(const Levels& levels, const TokenRows& tokens, std::int64_t first_input, int steps) {
  if (first_input == first_input_ && steps == steps_ && tokens.count == tokens_.count &&
      std::equal(tokens.rows.begin(), tokens.rows.begin() + tokens.count, tokens_.rows.begin())) {
    return;
  }
  static_assert(kMaxProductTokens <= 64);
  const auto split_step = target_ == Target::avx512 ? avx512::split_step : avx2::split_step;
  std::fill_n(unfinished_.data(), steps, 0);
  for (int token = 0; token < tokens.count; ++token) {
    const auto* inputs = static_cast<const std::uint16_t*>(tokens.rows[token]) + first_input;
    for (int index = 0; index < steps; ++index) {
      SplitStep& step = split_[index * tokens.count + token];
      split_step(levels, inputs + index * kStep, step);
      unfinished_[index] |= std::uint64_t{step.leftovers != 0} << token;
    }
  }
  tokens_ = tokens;
  first_input_ = first_input;
  steps_ = steps;
}

// Takes the inputs in spans, as long as there is room to split, and a span in tiles. Each sum grows step by
// step, so where the spans end changes no bit.
void Multiplier::multiply(const QuantizedMatrix& weights, const TokenRows& tokens, float* sums) {
  constexpr int kMaxGroups = kMaxSpanSteps * kMaxBlocks;
  static_assert(kMaxGroups * kRows <= ScaleReader::kCapacity);
  const Projection& projection = weights.projection;
  const Levels& levels = levels_of(weights.format);
  const bool has_zero_points = projection.zero_points.given();
  const std::int64_t stride = projection.weight.strides[1];
  const auto* codes =
      static_cast<const std::uint8_t*>(address(projection.weight, weights.expert, weights.first_output));
  const auto to_columns = target_ == Target::avx512 ? avx512::to_columns : avx2::to_columns;
  const auto multiply_tile = target_ == Target::avx512 ? avx512::multiply_tile : avx2::multiply_tile;
  ScaleReader reader(target_, weights);
  std::array<Column, kMaxGroups> scales;
  std::array<Column, kMaxGroups> zero_points;
  std::array<std::int16_t, kMaxGroups> groups;

  for (int token = 0; token < tokens.count; ++token) {
    std::fill_n(sums + token * kSumsStride, round_up(weights.outputs, kSumsPadding), 0.0F);
  }
  const int all_steps = static_cast<int>(weights.inputs / kStep);
  const int span =
      ceil_div(all_steps, ceil_div(all_steps, std::min(kMaxSpanSteps, kCapacity / tokens.count)));
  for (int first_step = 0; first_step < all_steps; first_step += span) {
    const int steps = std::min(span, all_steps - first_step);
    const int first_input = first_step * kStep;
    const int start = first_input + projection.grid.column_offset;
    const int blocks = steps * kStep / levels.block;
    for (int block = 0, group = 0, offset = start % projection.grid.columns; block < blocks; ++block) {
      groups[block] = static_cast<std::int16_t>(group);
      offset += levels.block;
      if (offset == projection.grid.columns) {
        offset = 0;
        ++group;
      }
    }
    const auto scales_at = [&](int row) {
      return ScaleReader::Block{row, kRows, start / projection.grid.columns, groups[blocks - 1] + 1};
    };
    // Prefetches run on past the last row, since the thread's next task most likely starts there.
    const int rows_ahead = kRows * ceil_div(kLeastBytesAhead, kRows * steps * kStepBytes);
    split(levels, tokens, first_input, steps);
    for (int row = 0; row < weights.outputs; row += kRows) {
      reader.prefetch(scales_at(row + rows_ahead));
      const ScaleReader::Block block = scales_at(row);
      const TileScales stored = reader.read_as_stored(block);
      to_columns(stored.values, projection.scales.dtype, stored.stride, block.groups, scales.data());
      if (has_zero_points) {
        to_columns(stored.zero_points, DType::uint8, stored.stride, block.groups, zero_points.data());
      }
      const std::uint8_t* corner = codes + row * stride + first_step * kStepBytes;
      multiply_tile({.levels = &levels,
                     .codes = corner,
                     .row_stride = stride,
                     .steps = steps,
                     .scales = scales.data(),
                     .zero_points = has_zero_points ? zero_points.data() : nullptr,
                     .groups = groups.data(),
                     .tokens = &tokens,
                     .first_input = first_input,
                     .split = split_.data(),
                     .unfinished = unfinished_.data(),
                     .ahead = reinterpret_cast<std::uintptr_t>(corner) + rows_ahead * stride},
                    sums + row);
    }
  }
  if (!projection.global_scales.given()) return;
  const float factor = load_float(address(projection.global_scales, weights.expert), DType::fp32, 0);
  for (int token = 0; token < tokens.count; ++token) {
    row_kernels(target_).scale(sums + token * kSumsStride, weights.outputs, factor);
  }
}

#endif

}  // namespace moekit::cpu::integer
