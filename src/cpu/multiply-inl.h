#if defined(MOEKIT_CPU_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_MULTIPLY_INL_H
#undef MOEKIT_CPU_MULTIPLY_INL_H
#else
#define MOEKIT_CPU_MULTIPLY_INL_H
#endif

#include <algorithm>
#include <array>

#include "cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

// Walks a matrix in blocks. A block comes from memory once, and is passed over once for each group of up to
// kTileTokens tokens, while the next one is prefetched. With one group, that is a plain stream.
template <WeightFormat Format, typename Tile>
class BlockedProduct {
 public:
  BlockedProduct(const Matrix& weights, const TokenRows& tokens, float* sums)
      : weights_(weights), tokens_(tokens), sums_(sums), passes_(ceil_div(tokens.count, kTileTokens)) {}

  void run() {
    const int outputs = static_cast<int>(weights_.outputs);
    for (int token = 0; token < tokens_.count; ++token) {
      std::fill_n(sums_ + token * kSumsStride, round_up(outputs, kSumsPadding), 0.0F);
    }
    Block block = block_at(0, 0);
    prefetcher_.queue(runs_of(block));
    // A head start: two tiles, or the whole block if each tile crosses all of its runs.
    prefetcher_.advance(runs_of(block).lines() *
                        (Tile::kInputsAdjacent ? 2 * Tile::kOutputs : block.outputs) / block.outputs);
    for (bool cold = true; block.inputs > 0; cold = false) {
      const Block next = block_after(block);
      prefetcher_.queue(runs_of(next));
      const int lines = std::max(runs_of(block).lines(), runs_of(next).lines());
      const int steps = ceil_div(block.outputs, Tile::kOutputs) * ceil_div(block.inputs, Tile::kStep);
      for (int pass = 0; pass < passes_; ++pass) {
        run_pass(block, pass, ceil_div(lines, cold && pass == 0 ? steps : steps * passes_));
      }
      block = next;
    }
    for (int token = 0; token < tokens_.count; ++token) Tile::finish(sums_ + token * kSumsStride, outputs);
  }

 private:
  using Stored = typename Format::Stored;

  // Has no inputs if it lies past the end.
  struct Block {
    int first_output = 0;
    int outputs = 0;
    std::int64_t first_input = 0;
    int inputs = 0;
  };

  // Inputs that do not fill a step get a block of their own, so that only they need copying.
  [[nodiscard]] Block block_at(int first_output, std::int64_t first_input) const {
    if (first_output >= weights_.outputs) return {};
    const int inputs =
        static_cast<int>(std::min<std::int64_t>(Tile::kBlockInputs, weights_.inputs - first_input));
    return {first_output, std::min(Tile::kBlockOutputs, static_cast<int>(weights_.outputs) - first_output),
            first_input, inputs < Tile::kStep ? inputs : inputs - inputs % Tile::kStep};
  }

  [[nodiscard]] Block block_after(const Block& block) const {
    const std::int64_t input = block.first_input + block.inputs;
    return input < weights_.inputs ? block_at(block.first_output, input)
                                   : block_at(block.first_output + block.outputs, 0);
  }

  [[nodiscard]] const Stored* weight_at(int output, std::int64_t input) const {
    return static_cast<const Stored*>(weights_.data) + output * weights_.output_stride +
           input * weights_.input_stride;
  }

  [[nodiscard]] std::int64_t run_stride() const {
    return Tile::kInputsAdjacent ? weights_.output_stride : weights_.input_stride;
  }

  [[nodiscard]] Runs runs_of(const Block& block) const {
    if (weights_.layout == Layout::strided) return {};
    return {.start = reinterpret_cast<std::uintptr_t>(weight_at(block.first_output, block.first_input)),
            .stride = run_stride() * sizeof(Stored),
            .bytes = (Tile::kInputsAdjacent ? block.inputs : block.outputs) * sizeof(Stored),
            .count = Tile::kInputsAdjacent ? block.outputs : block.inputs};
  }

  void run_pass(const Block& block, int pass, int lines_per_step) {
    // Groups of nearly equal size, since a small one widens as many weights for fewer multiplies.
    const int first_token = tokens_.count * pass / passes_;
    const int tokens = tokens_.count * (pass + 1) / passes_ - first_token;
    for (int token = 0; token < tokens; ++token) {
      Tile::pack(tokens_.rows[first_token + token], tokens_.dtype, block.first_input, block.inputs,
                 panel_.data() + token * Tile::kPanelStride);
    }
    static constexpr std::array<void (*)(const TileArguments<Format>&), kTileTokens> kKernels{
        Tile::template run<1>, Tile::template run<2>, Tile::template run<3>,
        Tile::template run<4>, Tile::template run<5>, Tile::template run<6>};
    const int depth = round_up(block.inputs, Tile::kStep);
    const bool in_place = weights_.layout != Layout::strided && depth == block.inputs;
    const int end = block.first_output + block.outputs;
    for (int output = block.first_output; output < end; output += Tile::kOutputs) {
      TileArguments<Format> tile{.weights = weight_at(output, block.first_input),
                                 .stride = run_stride(),
                                 .depth = depth,
                                 .panel = panel_.data(),
                                 .sums = sums_ + first_token * kSumsStride + output,
                                 .prefetcher = &prefetcher_,
                                 .lines_per_step = lines_per_step};
      const int outputs = std::min(Tile::kOutputs, end - output);
      if (!in_place || outputs < Tile::kOutputs) copy_tile(outputs, block.inputs, tile);
      kKernels[tokens - 1](tile);
    }
  }

  // Points a ragged or strided tile at a dense copy, padded with zeros.
  HWY_NOINLINE void copy_tile(int outputs, int inputs, TileArguments<Format>& tile) {
    const int runs = Tile::kInputsAdjacent ? outputs : inputs;
    const int length = Tile::kInputsAdjacent ? inputs : outputs;
    const int padded_length = Tile::kInputsAdjacent ? tile.depth : Tile::kOutputs;
    const std::int64_t step = Tile::kInputsAdjacent ? weights_.input_stride : weights_.output_stride;
    std::fill_n(copy_.data(), Tile::kOutputs * tile.depth, Stored{});
    for (int run = 0; run < runs; ++run) {
      const Stored* from = tile.weights + run * tile.stride;
      Stored* to = copy_.data() + run * padded_length;
      if (step == 1) {
        std::copy_n(from, length, to);
      } else {
        for (int index = 0; index < length; ++index) to[index] = from[index * step];
      }
    }
    tile.weights = copy_.data();
    tile.stride = padded_length;
  }

  alignas(kCacheLine) std::array<float, std::size_t{kTileTokens} * Tile::kPanelStride> panel_;
  alignas(kCacheLine) std::array<Stored, std::size_t{Tile::kOutputs} * Tile::kBlockInputs> copy_;
  const Matrix& weights_;
  const TokenRows& tokens_;
  float* sums_;
  int passes_;
  Prefetcher prefetcher_;
};

template <WeightFormat Format>
void multiply_as(const Matrix& weights, const TokenRows& tokens, float* sums) {
  if (weights.layout == Layout::outputs_adjacent) {
    BlockedProduct<Format, BroadcastTile<Format>>(weights, tokens, sums).run();
  } else {
    BlockedProduct<Format, DotTile<Format>>(weights, tokens, sums).run();
  }
}

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
