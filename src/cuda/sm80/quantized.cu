#include "cuda/formats/e4m3.cuh"
#include "cuda/formats/fp4.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/int8.cuh"
#include "cuda/sm80/kernel.cuh"
#include "cuda/sm80/span_scales.cuh"

namespace moekit::cuda::sm80 {
namespace {

// Expands a warp's weights in registers, a span of inputs at a time, and takes the tokens past them. The
// products of 16 tokens are scaled as soon as they are whole, so they need few registers beside the sums.
template <typename Codec, typename Tile>
class ExpandingMultiplier {
 public:
  __device__ ExpandingMultiplier(const Gemm& gemm, const TokenTile& tile, int weight_tile, int first_input)
      : tokens_(tile.rows), scales_(gemm, tile.expert, weight_tile, first_input) {}

  __device__ void add_stage(const Gemm& gemm, const unsigned char* stage, typename Tile::Sums& sums) {
    if constexpr (Codec::kScaling == Scaling::exponents) {
      add_spans<true, Scales::none>(stage, sums);
    } else {
      if constexpr (Codec::kScaling != Scaling::folded) {
        if (scales_.fine()) return add_scaled_spans<true>(gemm, stage, sums);
      }
      if constexpr (Codec::kScaling != Scaling::inline_blocks) {
        if (scales_last(gemm)) return add_spans<false, Scales::none>(stage, sums);
        add_scaled_spans<false>(gemm, stage, sums);
      }
    }
  }

  // Any stage that has been filled will do.
  __device__ void finish(const Gemm& gemm, const unsigned char* stage, typename Tile::Sums& sums) const {
    if (!scales_last(gemm)) return;
    scales_.scale_whole_rows(sums);
    if (gemm.input_scales != nullptr)
      scale_tokens(sums, reinterpret_cast<const float*>(stage + Tile::kScalesOffset));
  }

 private:
  static constexpr int kGroups = Tile::kRowGroups;
  using T = typename Codec::Type;
  // Which scales go on the products.
  enum class Scales : std::uint8_t { none, of_rows, of_warp_and_tokens, of_rows_and_tokens };

  static __device__ bool warp_shares_scales(const Gemm& gemm) {
    const ScaleGrid& first = gemm.matrices_of_half(0).grid;
    return (first.rows | first.row_offset | gemm.up.grid.rows | gemm.up.grid.row_offset) % (16 * kGroups) ==
           0;
  }

  // Scales that never change along a row can wait for the end.
  [[nodiscard]] __device__ bool scales_last(const Gemm& gemm) const {
    return scales_.whole_rows() && gemm.input_scales_per_row <= 1;
  }

  // The special cases only save instructions: the bits are the same.
  template <bool kFine>
  __device__ void add_scaled_spans(const Gemm& gemm, const unsigned char* stage, typename Tile::Sums& sums) {
    if constexpr (Codec::kScaling != Scaling::folded && Tile::kTokenGroups > 1) {
      if (gemm.input_scales == nullptr) return add_spans<kFine, Scales::of_rows>(stage, sums);
    }
    if constexpr (!kFine && std::is_same_v<Codec, E4m3<T>> && Tile::kTokenGroups > 4) {
      if (warp_shares_scales(gemm)) return add_spans<false, Scales::of_warp_and_tokens>(stage, sums);
    }
    add_spans<kFine, Scales::of_rows_and_tokens>(stage, sums);
  }

  template <bool kFine, Scales kScales>
  __device__ void add_spans(const unsigned char* stage, typename Tile::Sums& sums) {
    scales_.template enter_stage<kFine>();
#pragma unroll
    for (int span = 0; span < Tile::kStageDepth / kSpanDepth<kFine>; ++span)
      add_span<kSpanDepth<kFine> / 16, kScales>(stage, span, sums);
  }

  // A span is kSteps steps of 16 inputs.
  template <int kSteps, Scales kScales>
  __device__ void add_span(const unsigned char* stage, int span, typename Tile::Sums& sums) {
    const int slab = span * kSteps / 4;
    const int first_step = span * kSteps % 4;
    constexpr bool kScaled = kScales != Scales::none;
    Fragment weights[kSteps][kGroups];
    float row_scales[kGroups][2];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const std::uint32_t terms[] = {scales_.term(span, group, 0), scales_.term(span, group, 1)};
      Codec codec;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i % 4 == 0) {
          codec.read(WeightTile<Tile::kRows, Tile::kSlabs>{stage}, Tile::first_row(group), slab + i / 4);
        }
        codec.expand((first_step + i) % 4, terms, weights[i][group]);
      }
#pragma unroll
      for (int upper = 0; upper < 2 && kScaled; ++upper) {
        const bool repeats = kScales == Scales::of_warp_and_tokens && group + upper > 0;
        row_scales[group][upper] = repeats ? row_scales[0][0] : scales_.scale(codec, span, group, upper);
      }
    }

    const std::uint32_t lines = shared_address(stage) + kept(token_fragment_offset());
    const auto* token_scales =
        reinterpret_cast<const float*>(stage + Tile::kScalesOffset) + slab / 2 * Tile::kTokens;
#pragma unroll
    for (int index = 0; index < Tile::kTokenGroups; ++index) {
      // Groups overlap only between two branches.
      if (index > 0 && index % 2 == 0 && 16 * index >= tokens_) break;
      float products[kGroups][8] = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        Fragment tokens;
        load_matrices<false>(tokens, along_line(lines, (first_step + i) % 4) + Tile::kTokensOffset +
                                         (slab + i / 4) * Tile::kSlabBytes + index * 16 * kLineBytes);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          multiply_fragments<T>(kScaled ? products[group] : &sums[group][8 * index], weights[i][group],
                                tokens);
        }
      }
      if constexpr (kScales == Scales::of_rows) {
        for_each_sum(products, [&](float product, int group, int upper, int i) {
          float& sum = sums[group][8 * index + i];
          sum = fmaf(product, row_scales[group][upper], sum);
        });
      } else if constexpr (kScaled) {
        const float2 pairs[] = {scales_of_tokens(token_scales, 2 * index),
                                scales_of_tokens(token_scales, 2 * index + 1)};
        for_each_sum(products, [&](float product, int group, int upper, int i) {
          float& sum = sums[group][8 * index + i];
          sum = fmaf(product, row_scales[group][upper] * (i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y), sum);
        });
      }
    }
  }

  int tokens_;
  SpanScales<Codec, Tile> scales_;
};

template <typename Codec>
struct Expanding {
  using Type = typename Codec::Type;
  static constexpr int kBits = Codec::kBits;
  static constexpr int kRecordBytes = Codec::kRecordBytes;
  static constexpr bool kTransposed = false;

  template <typename Tile>
  static __device__ void multiply(const Gemm& gemm, const TileRows& rows, int weight_tile, Steps steps,
                                  unsigned char* shared, typename Tile::Sums& sums) {
    const std::conditional_t<kBits == 4, RecordLoader<Tile>, LineLoader<Tile>> weights(gemm, rows.tile.expert,
                                                                                       weight_tile);
    const TokenLoader<Tile> tokens(gemm, rows);
    const ScaleLoader<Tile> scales(gemm, rows, shared);
    ExpandingMultiplier<Codec, Tile> multiplier(gemm, rows.tile, weight_tile,
                                                steps.first * Tile::kStageDepth);

    // Multiply each stage while the next ones are in flight.
    const auto offset_of = [](unsigned step) { return step % Tile::kStages * Tile::kStageBytes; };
#pragma unroll 1
    for (int step = 1 - Tile::kStages; step < steps.count; ++step) {
      wait_for_copies<Tile::kStages - 2>();
      __syncthreads();
      if (const int ahead = step + Tile::kStages - 1; ahead < steps.count) {
        const std::uint32_t stage = shared_address(shared) + offset_of(ahead);
        weights.load(steps.first + ahead, stage);
        tokens.load(steps.first + ahead, stage + Tile::kTokensOffset);
        scales.load(gemm, steps.first + ahead, stage + Tile::kScalesOffset);
      }
      commit_copies();
      if (step >= 0) multiplier.add_stage(gemm, shared + offset_of(step), sums);
    }

    multiplier.finish(gemm, shared, sums);
    if constexpr (Codec::kFactor != 1) {
      scale_rows(sums, [&](int group, int /*upper*/) {
        const Matrices& matrices = gemm.matrices_of_half(Tile::first_row(group) / (Tile::kRows / 2));
        return Codec::kFactor * matrices.global_scale(rows.tile.expert);
      });
    }
  }
};

template <typename T>
void launch_format(int tactic, const BlockGemm& work, void* stream) {
  switch (work.gemm.format) {
    case Format::mxfp4:
      return launch_tactic<Expanding<Mxfp4<T>>>(tactic, work, stream);
    case Format::nvfp4:
      return launch_tactic<Expanding<Nvfp4<T>>>(tactic, work, stream);
    case Format::int4:
      return launch_tactic<Expanding<Int4<T>>>(tactic, work, stream);
    case Format::int8:
      return launch_tactic<Expanding<Int8<T>>>(tactic, work, stream);
    default:
      return launch_tactic<Expanding<E4m3<T>>>(tactic, work, stream);
  }
}

}  // namespace

void multiply_quantized(int tactic, const BlockGemm& work, void* stream) {
  if (work.gemm.input_type == DType::fp16) return launch_format<__half>(tactic, work, stream);
  if (work.gemm.format == Format::mxfp8 && work.gemm.input_scales_per_row <= 1)
    return launch_tactic<Expanding<FoldedMxfp8>>(tactic, work, stream);
  launch_format<__nv_bfloat16>(tactic, work, stream);
}

}  // namespace moekit::cuda::sm80
