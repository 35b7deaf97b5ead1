#pragma once

#include "cuda/decode/split/inputs.cuh"
#include "cuda/decode/split/scale_stream.cuh"
#include "cuda/decode/split/unit_store.cuh"
#include "cuda/sm80/mma.cuh"

namespace moekit::cuda::decode::split {

// Multiplies a unit's weights by its tile's tokens, 128 inputs at a time.
template <typename Codec>
class Products {
 public:
  __device__ Products(const Phase& phase, const Inputs& inputs)
      : inputs_(inputs), scales_tokens_(Codec::kBits < 16 && phase.pass.format != InputFormat::plain) {}

  // `tile` counts from the share's first. Columns past the tile's rows repeat the last.
  __device__ void enter_tile(const Arguments& arguments, const Phase& phase, int tile) {
    const auto row_of = [&](int token) {
      return tile * arguments.tile_rows + min(token, arguments.tile_rows - 1);
    };
    const int lane = lane_index();
    tokens_ = kInWords ? row_of(lane / 4) * phase.row_bytes() + lane % 4 * 8
                       : row_of(lane % 8) * phase.row_bytes() + lane / 8 * kChunkBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      token_scales_[i] = static_cast<unsigned>(row_of(lane % 4 * 2 + i) * phase.padded_depth) / kInputBlock;
  }

  // Adds the unit's `block`-th 128 inputs, which are the `in_stage`-th of this stage.
  __device__ void add(const Stage<Codec>& weights, const ScaleStream<Codec>& row_scales, int block,
                      int in_stage, UnitSums& sums) const {
    constexpr bool kFolded = Codec::kScaling == Scaling::folded;
    UnitSums block_sums = {};
    Codec codecs[2];
#pragma unroll
    for (int group = 0; group < kBlockGroups; ++group) {
      const int first_step = group % 2 * 2;
      Fragment tokens;
      read_tokens(block * kInputBlock + group * kGroupDepth, tokens);
      const auto [scales, terms] = row_scales.of_group(in_stage, group);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (first_step == 0) codecs[half].read(weights, half * kHalfRows, 2 * in_stage + group / 2);
        float products[4] = {};
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          Fragment fragment;
          codecs[half].expand(first_step + step, {terms.values[2 * half], terms.values[2 * half + 1]},
                              fragment);
          sm80::mma<typename Codec::Type>(kFolded ? block_sums[half] : products, fragment, tokens[2 * step],
                                          tokens[2 * step + 1]);
        }
        if constexpr (!kFolded) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            float scale = scales.values[2 * half + i / 2];
            if constexpr (Codec::kScaling == Scaling::inline_blocks)
              scale = codecs[half].scale(first_step, i / 2);
            block_sums[half][i] = fmaf(products[i], scale, block_sums[half][i]);
          }
        }
      }
    }
    const float scales[] = {token_scale(0, block), token_scale(1, block)};
    for_each_sum(sums, [&](float& sum, int half, int /*upper*/, int index) {
      sum = fmaf(block_sums[half][index], scales[index % 2], sum);
    });
  }

 private:
  // Of 8-bit weights a lane has four adjacent ones in each step, and not two and two.
  static constexpr bool kInWords = Codec::kBits == 8;

  // For two steps.
  __device__ void read_tokens(int input, Fragment& tokens) const {
    const unsigned char* const place = inputs_.values + tokens_ + input * 2;
    if constexpr (kInWords) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint2 pairs = reinterpret_cast<const uint2*>(place)[4 * step];
        tokens[2 * step] = pairs.x;
        tokens[2 * step + 1] = pairs.y;
      }
    } else {
      sm80::load_matrices<false>(tokens, shared_address(place));
    }
  }

  [[nodiscard]] __device__ float token_scale(int token, int block) const {
    return scales_tokens_ ? inputs_.scales[token_scales_[token] + block] : 1;
  }

  const Inputs& inputs_;
  bool scales_tokens_;
  // Where this lane's values and its two tokens' scales start.
  int tokens_ = 0;
  unsigned token_scales_[2] = {};
};

}  // namespace moekit::cuda::decode::split
