#if defined(MOEKIT_CPU_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_MULTIPLY_INL_H
#undef MOEKIT_CPU_MULTIPLY_INL_H
#else
#define MOEKIT_CPU_MULTIPLY_INL_H
#endif

#include <algorithm>
#include <array>

#include "cpu/inputs.h"
#include "cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

template <typename Tile, WeightFormat Format>
HWY_INLINE void run_tile(int tokens, const TileArguments<Format>& tile) {
  static constexpr std::array<void (*)(const TileArguments<Format>&), kTileTokens> kKernels{
      Tile::template run<1>, Tile::template run<2>, Tile::template run<3>,
      Tile::template run<4>, Tile::template run<5>, Tile::template run<6>};
  kKernels[tokens - 1](tile);
}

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
    for (bool cold = true; block.inputs > 0; cold = false) {
      const Block next = block_after(block);
      const Block fetched = Tile::kFetchesFar && next.inputs > 0 ? block_after(next) : next;
      for (int pass = 0; pass < passes_; ++pass) run_pass({block, fetched, pass, cold});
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

  struct Pass {
    Block block;
    // The block to prefetch.
    Block next;
    int index;
    // The block is the first, so nothing has prefetched it.
    bool cold;
  };

  // Tiles of nearly equal depth, since each prefetches only as much as it reads.
  static int even_depth(std::int64_t inputs) {
    return static_cast<int>(round_up(ceil_div(inputs, ceil_div(inputs, Tile::kMaxDepth)), Tile::kStep));
  }

  // Inputs that do not fill a step get a block of their own, so that only they need copying.
  [[nodiscard]] Block block_at(int first_output, std::int64_t first_input) const {
    const std::int64_t outputs = std::min<std::int64_t>(Tile::kBlockOutputs, weights_.outputs - first_output);
    const std::int64_t inputs =
        std::min<std::int64_t>(Tile::block_inputs(tokens_.count, depth_), weights_.inputs - first_input);
    if (outputs == 0) return {};
    return {first_output, static_cast<int>(outputs), first_input,
            static_cast<int>(inputs < Tile::kStep ? inputs : inputs - inputs % Tile::kStep)};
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

  // Of the runs first … end − 1, those that the block has. Offsets count from the block's corner.
  [[nodiscard]] Ahead runs_of(const Block& block, int first, int end, int offset) const {
    const int count = std::min(end, Tile::kInputsAdjacent ? block.outputs : block.inputs) - first;
    const int length = Tile::kInputsAdjacent ? block.inputs : block.outputs;
    if (count <= 0 || offset >= length || weights_.layout == Layout::strided) return {};
    const Stored* start = weight_at(block.first_output, block.first_input) + first * run_stride() + offset;
    return {reinterpret_cast<std::uintptr_t>(start), run_stride() * sizeof(Stored), count};
  }

  // What the tile at (output, input) of the block prefetches. The passes share the next block evenly.
  [[nodiscard]] Ahead ahead_of(const Pass& pass, int output, int input) const {
    if constexpr (Tile::kInputsAdjacent) {
      const int below = output + Tile::kOutputs;
      if (pass.index == 0 && (pass.cold || passes_ == 1)) {
        // These weights are on their way from memory, so there is time for no more than the next tile's.
        return below < pass.block.outputs ? runs_of(pass.block, below, below + Tile::kOutputs, input)
                                          : runs_of(pass.next, 0, Tile::kOutputs, input);
      }
      const int sharing = pass.cold ? passes_ - 1 : passes_;
      const int done = (pass.cold ? pass.index - 1 : pass.index) * pass.block.outputs;
      return runs_of(pass.next, (done + output) / sharing, (done + below) / sharing, input);
    }
    return runs_of(pass.next, pass.index * inputs_ahead_, (pass.index + 1) * inputs_ahead_, output);
  }

  float* panel_at(int input) {
    return panel_.data() + (input == 0 ? 0 : input / depth_ * Tile::kMaxDepth * kTileTokens);
  }

  HWY_INLINE void pack(int token, std::int64_t first, int count, float* to) {
    if (tokens_.reader == nullptr) return Tile::pack(tokens_.rows[token], tokens_.dtype, first, count, to);
    tokens_.reader->read(token, first, count, to);
    Tile::pack(to, DType::fp32, 0, count, to);
  }

  // By value, so that what does not change is worked out once and not for each tile.
  void run_pass(const Pass pass) {
    const Block& block = pass.block;
    // Groups of nearly equal size, since a small one widens as many weights for fewer multiplies.
    const int first_token = tokens_.count * pass.index / passes_;
    const int tokens = tokens_.count * (pass.index + 1) / passes_ - first_token;
    for (int input = 0; input < block.inputs; input += depth_) {
      for (int token = 0; token < tokens; ++token) {
        pack(first_token + token, block.first_input + input, std::min(depth_, block.inputs - input),
             panel_at(input) + token * Tile::kMaxDepth);
      }
    }
    const bool in_place = weights_.layout != Layout::strided && block.inputs % Tile::kStep == 0;
    float* const sums = sums_ + first_token * kSumsStride + block.first_output;
    for (int output = 0; output < block.outputs; output += Tile::kOutputs) {
      const int outputs = std::min(Tile::kOutputs, block.outputs - output);
      for (int input = 0; input < block.inputs; input += depth_) {
        const int inputs = std::min(depth_, block.inputs - input);
        TileArguments<Format> tile{
            .weights = weight_at(block.first_output + output, block.first_input + input),
            .stride = run_stride(),
            .depth = round_up(inputs, Tile::kStep),
            .panel = panel_at(input),
            .sums = sums + output,
            .ahead = ahead_of(pass, output, input)};
        if (!in_place || outputs < Tile::kOutputs) copy_tile(outputs, inputs, tile);
        run_tile<Tile>(tokens, tile);
      }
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

  alignas(kCacheLine) std::array<float, std::size_t{kTileTokens} * Tile::kMaxBlockInputs> panel_;
  alignas(kCacheLine) std::array<Stored, std::size_t{Tile::kOutputs} * Tile::kMaxDepth> copy_;
  const Matrix weights_;
  const TokenRows& tokens_;
  float* sums_;
  int passes_;
  int depth_ = even_depth(std::max<std::int64_t>(weights_.inputs, 1));
  // One pass's share of a block's inputs.
  int inputs_ahead_ = ceil_div(Tile::block_inputs(tokens_.count, depth_), passes_);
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
