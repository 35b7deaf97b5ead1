#include "cpu/quantized_product.h"

#include <algorithm>
#include <array>

#include "cpu/inputs.h"
#include "cpu/rows.h"
#include "cpu/scale_reader.h"
#include "layer/integer.h"
#include "layer/projection.h"
#include "layer/scalar.h"

namespace moekit::cpu {
namespace {

const CodeKernels& kernels_for(Target target, Format format) {
  const auto& kernels = format == Format::mxfp4   ? kMxfp4Kernels
                        : format == Format::nvfp4 ? kNvfp4Kernels
                        : format == Format::int4  ? kInt4Kernels
                        : format == Format::int8  ? kInt8Kernels
                        : format == Format::mxfp8 ? kMxfp8Kernels
                                                  : kFp8Kernels;
  return *kernels[static_cast<int>(target)];
}

// Takes the inputs in spans, for which the tokens are packed once; a span in blocks of rows, each of which
// prefetches the next; and a block in tiles, whose depth suits L1. The first pass over a tile decodes it in
// registers. If more tokens wait, it also keeps the weights for their passes. Both give the same bits.
class QuantizedProduct {
 public:
  QuantizedProduct(Target target, const QuantizedMatrix& weights, const TokenRows& tokens, float* sums)
      : scales_(target, weights),
        target_(target),
        kernels_(kernels_for(target, weights.format)),
        weights_(weights),
        codes_(weights.projection.weight),
        grid_(weights.projection.grid),
        tokens_(tokens),
        sums_(sums),
        first_pass_(tokens.count <= kTileTokens ? kernels_.multiply[tokens.count - 1]
                                                : kernels_.multiply_and_expand) {}

  void run() {
    for (int token = 0; token < tokens_.count; ++token) {
      std::fill_n(sums_ + token * kSumsStride, round_up(weights_.outputs, kSumsPadding), 0.0F);
    }
    // Tiny groups have so many scales that a block can hold only one tile's.
    const int tiles = grid_.columns < 16 ? 1 : std::min(kSpanTiles, kMaxProductTokens / tokens_.count);
    const int span = tiles * depth_;
    for (std::int64_t first = 0; first < weights_.inputs; first += span) {
      run_span({first, static_cast<int>(std::min<std::int64_t>(span, weights_.inputs - first))});
    }
    float factor = kernels_.factor;
    const TensorView& global_scales = weights_.projection.global_scales;
    if (global_scales.given()) factor *= load_float(address(global_scales, weights_.expert), DType::fp32, 0);
    for (int token = 0; factor != 1 && token < tokens_.count; ++token) {
      row_kernels(target_).scale(sums_ + token * kSumsStride, weights_.outputs, factor);
    }
  }

 private:
  static constexpr int kSpanTiles = 4;
  static constexpr int kBlockRows = 32;
  // How far prefetches run ahead of a few tokens.
  static constexpr int kBytesAhead = 8192;

  struct Span {
    std::int64_t first;
    int inputs;
  };

  [[nodiscard]] int bytes_of(std::int64_t inputs) const {
    return static_cast<int>(stored_columns(weights_.format, inputs));
  }

  [[nodiscard]] const std::uint8_t* codes_at(int row, std::int64_t input) const {
    return static_cast<const std::uint8_t*>(address(codes_, weights_.expert, weights_.first_output + row)) +
           bytes_of(input) * codes_.strides[2];
  }

  float* panel_of(int tile, int token) {
    return panel_.data() + std::ptrdiff_t{tile * tokens_.count + token} * kDotDepth;
  }

  float* expanded_row(int row) { return expanded_.data() + std::ptrdiff_t{row} * kDotDepth; }

  void run_span(const Span& span) {
    const int start = static_cast<int>(span.first) + grid_.column_offset;
    const int groups = ceil_div(start % grid_.columns + span.inputs, grid_.columns);
    const int wanted_rows = tokens_.count > kTileTokens ? kBlockRows : kBytesAhead / bytes_of(span.inputs);
    const int block_rows =
        std::min(std::clamp(wanted_rows, 2 * kTileRows, kBlockRows), ScaleReader::kCapacity / groups) /
        kTileRows * kTileRows;
    const auto block_at = [&](int row) {
      return ScaleReader::Block{row, std::min(block_rows, weights_.outputs - row), start / grid_.columns,
                                groups};
    };
    scales_.prefetch(block_at(0));
    describe_chunks(span);
    pack_tokens(span);
    for (int row = 0; row < weights_.outputs; row += block_rows) {
      const ScaleReader::Block block = block_at(row);
      // Prefetches run on past the last row, since the thread's next task most likely starts there.
      scales_.prefetch({row + block.rows, block_rows, block.first_group, groups});
      const TileScales scales = scales_.read(block);
      for (int tile = 0, input = 0; input < span.inputs; ++tile, input += depth_) {
        const CodeTile codes{.tables = &tables_,
                             .codes = codes_at(row, span.first + input),
                             .row_stride = codes_.strides[1],
                             .byte_stride = codes_.strides[2],
                             .scales = scales,
                             .chunks = chunks_.data() + input / kChunk,
                             .inputs = std::min(depth_, span.inputs - input),
                             .group_size = grid_.columns,
                             .group_offset = start + input,
                             .ahead = 0,
                             .expanded = expanded_row(0)};
        if (first_pass_ == nullptr || !regular_[tile] || block.rows % kTileRows != 0) {
          expand(codes, block.rows);
          multiply_expanded(0, block, tile, codes.inputs);
          continue;
        }
        run_first_pass(codes, block, tile);
        if (tokens_.count > kTileTokens) multiply_expanded(kTileTokens, block, tile, codes.inputs);
      }
    }
  }

  void describe_chunks(const Span& span) {
    // The rows of a tile whose next cache lines one chunk's prefetches take in turn.
    const int turns = kCacheLine / bytes_of(kChunk);
    const int one_scale = weights_.format == Format::nvfp4 ? kChunk / 2 : kChunk;
    int offset = (static_cast<int>(span.first) + grid_.column_offset) % grid_.columns;
    int group = 0;
    Chunk* chunk = chunks_.data();
    for (int tile = 0, first = 0; first < span.inputs; ++tile, first += depth_) {
      regular_[tile] = true;
      const int inputs = std::min(depth_, span.inputs - first);
      for (int input = 0, turn = 0, line = 0; input < inputs; input += kChunk, ++chunk) {
        *chunk = {.ahead = static_cast<std::uintptr_t>(turn * codes_.strides[1] + line),
                  .group = group,
                  .regular = codes_.strides[2] == 1 && input + kChunk <= inputs &&
                             offset + one_scale <= grid_.columns};
        regular_[tile] = regular_[tile] && chunk->regular;
        for (offset += kChunk; offset >= grid_.columns; offset -= grid_.columns) ++group;
        if (++turn == turns) {
          turn = 0;
          line += kCacheLine;
        }
      }
    }
  }

  void pack_tokens(const Span& span) {
    for (int tile = 0, input = 0; input < span.inputs; ++tile, input += depth_) {
      const int count = std::min(depth_, span.inputs - input);
      for (int token = 0; token < tokens_.count; ++token) {
        float* const panel = panel_of(tile, token);
        if (tokens_.reader != nullptr) {
          tokens_.reader->read(token, span.first + input, count, panel);
        } else {
          input_kernels(target_).widen(tokens_.rows[token], tokens_.dtype, span.first + input, count, panel);
        }
        std::fill(panel + count, panel + round_up(count, kChunk), 0.0F);
        kernels_.arrange(panel, count);
      }
    }
  }

  void run_first_pass(CodeTile codes, const ScaleReader::Block& block, int tile) {
    const std::int64_t scale_bytes = is_float(weights_.projection.scales.dtype) ? sizeof(float) : 1;
    const std::int64_t scale_step = kTileRows * codes.scales.stride;
    for (int row = 0; row < block.rows; row += kTileRows) {
      codes.ahead = reinterpret_cast<std::uintptr_t>(codes.codes) + block.rows * codes.row_stride;
      first_pass_(codes, panel_of(tile, 0), sums_ + block.first_row + row);
      if (row + kTileRows == block.rows) break;
      codes.codes += kTileRows * codes.row_stride;
      codes.expanded = expanded_row(row + kTileRows);
      codes.scales.values = static_cast<const std::byte*>(codes.scales.values) + scale_step * scale_bytes;
      if (codes.scales.zero_points != nullptr) codes.scales.zero_points += scale_step;
    }
  }

  void expand(const CodeTile& codes, int rows) {
    kernels_.expand(codes, rows);
    std::fill(expanded_row(rows), expanded_row(round_up(rows, kTileRows)), 0.0F);
  }

  // For the tokens from `start` on.
  void multiply_expanded(int start, const ScaleReader::Block& block, int tile, int inputs) {
    const int count = tokens_.count - start;
    const int passes = ceil_div(count, kTileTokens);
    for (int pass = 0; pass < passes; ++pass) {
      const int first = start + count * pass / passes;
      const int tokens = start + count * (pass + 1) / passes - first;
      for (int row = 0; row < block.rows; row += kTileRows) {
        kMultiplyExpanded[static_cast<int>(target_)](
            {.weights = expanded_row(row),
             .panel = panel_of(tile, first),
             .sums = sums_ + std::ptrdiff_t{first} * kSumsStride + block.first_row + row,
             .tokens = tokens,
             .depth = round_up(inputs, kChunk)});
      }
    }
  }

  alignas(kCacheLine) std::array<float, std::size_t{kMaxProductTokens} * kDotDepth> panel_;
  alignas(kCacheLine) std::array<float, std::size_t{kBlockRows} * kDotDepth> expanded_;
  ScaleReader scales_;
  std::array<Chunk, kSpanTiles * kDotDepth / kChunk> chunks_;
  // Whether all of a tile's chunks are.
  std::array<bool, kSpanTiles> regular_;
  Target target_;
  const CodeKernels& kernels_;
  const CodeTables& tables_ = code_tables();
  const QuantizedMatrix& weights_;
  const TensorView& codes_;
  const ScaleGrid grid_;
  const TokenRows& tokens_;
  float* sums_;
  CodeKernels::Multiply first_pass_;
  int depth_ = static_cast<int>(
      round_up(ceil_div(weights_.inputs, ceil_div(weights_.inputs, kDotDepth)), InputReader::kAlignment));
};

}  // namespace

void multiply(Target target, const QuantizedMatrix& weights, const TokenRows& tokens, float* sums) {
  QuantizedProduct(target, weights, tokens, sums).run();
}

}  // namespace moekit::cpu
