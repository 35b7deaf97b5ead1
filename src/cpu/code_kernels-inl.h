#if defined(MOEKIT_CPU_CODE_KERNELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_CODE_KERNELS_INL_H
#undef MOEKIT_CPU_CODE_KERNELS_INL_H
#else
#define MOEKIT_CPU_CODE_KERNELS_INL_H
#endif

#include <algorithm>
#include <array>

#include "cpu/code_kernels.h"
#include "cpu/gather.h"
#include "cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

inline constexpr int kChunkVectors = kChunk / kLanes;
using ChunkFloats = Floats[kChunkVectors];

// Where a chunk's scales are in TileScales. Only a format with groups of 16 reads the second.
struct ScaleIndex {
  std::int64_t first_half;
  std::int64_t second_half;
};

// How a chunk's codes become weights, scaled, in the order that `arrange` gives to a chunk of floats.
template <typename Format>
concept CodeFormat = requires(const CodeTile& tile, ChunkFloats& weights, float* inputs) {
  { Format::kChunkBytes } -> std::convertible_to<int>;
  { Format::kFactor } -> std::convertible_to<float>;
  Format::decode(tile, tile.codes, ScaleIndex{}, weights);
  Format::arrange(inputs);
};

template <CodeFormat Format>
class CodeKernelsFor {
 public:
  static constexpr CodeKernels table() {
    CodeKernels kernels{{}, nullptr, expand, arrange, Format::kFactor};
    if constexpr (kLanes > 1) {
      kernels.multiply = {multiply<1>, multiply<2>, multiply<3>, multiply<4>, multiply<5>, multiply<6>};
      kernels.multiply_and_expand = multiply<kTileTokens, true>;
    }
    return kernels;
  }

 private:
  // The registers that decoding needs.
  static constexpr int kSpare = 6;

  static constexpr int rows_at_once(int tokens) {
    int rows = kTileVectors;
    while (tokens * rows + kSpare > kRegisters) rows /= 2;
    return rows;
  }

  static HWY_INLINE void store(const ChunkFloats& weights, float* to) {
    MOEKIT_UNROLL for (int vector = 0; vector < kChunkVectors; ++vector)
        hn::Store(weights[vector], kFloats, to + vector * kLanes);
  }

  template <int kTokens, bool kKeeps = false>
  static HWY_NOINLINE void multiply(const CodeTile& shared, const float* panel, float* out) {
    constexpr int kRows = rows_at_once(kTokens);
    constexpr bool kHoldsInputs = kTokens * (kRows + kChunkVectors) + kSpare <= kRegisters;
    const CodeTile tile = shared;
    const Chunk* const end = tile.chunks + tile.inputs / kChunk;
    Floats totals[kTokens][kTileVectors];
    for (int first_row = 0; first_row < kTileVectors; first_row += kRows) {
      Floats sums[kTokens][kRows];
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) sums[token][row] = hn::Zero(kFloats);
      }
      const std::uint8_t* codes = tile.codes + first_row * tile.row_stride;
      const float* inputs = panel;
      for (const Chunk* chunk = tile.chunks; chunk < end;
           ++chunk, codes += Format::kChunkBytes, inputs += kChunk) {
        prefetch<1>(tile.ahead + chunk->ahead);
        if (Format::kChunkBytes == kChunk) prefetch<1>(tile.ahead + chunk->ahead + 2 * tile.row_stride);
        const std::int64_t group = chunk->group;
        MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) {
          const std::int64_t scale = (first_row + row) * tile.scales.stride + group;
          ChunkFloats weights;
          Format::decode(tile, codes + row * tile.row_stride, {scale, scale + 1}, weights);
          if (kKeeps) store(weights, tile.expanded + (first_row + row) * kDotDepth + (inputs - panel));
          MOEKIT_UNROLL for (int vector = 0; vector < kChunkVectors; ++vector) {
            MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
              const float* x = inputs + token * kDotDepth + vector * kLanes;
              if constexpr (kHoldsInputs) {
                accumulate(sums[token][row], weights[vector], hn::Load(kFloats, x));
              } else {
                accumulate(sums[token][row], weights[vector], x);
              }
            }
          }
        }
      }
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) totals[token][first_row + row] = sums[token][row];
      }
    }
    MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
      DotTile<Fp32>::add_lane_sums(totals[token], out + token * kSumsStride);
    }
  }

  static void expand(const CodeTile& shared, int rows) {
    const CodeTile tile = shared;
    float* to = tile.expanded;
    const int chunks = ceil_div(tile.inputs, kChunk);
    for (int row = 0; row < rows; ++row, to += kDotDepth) {
      const std::uint8_t* codes = tile.codes + row * tile.row_stride;
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (HWY_UNLIKELY(!tile.chunks[chunk].regular)) {
          expand_irregular(shared, row, chunk, to + chunk * kChunk);
          continue;
        }
        const std::int64_t scale = row * tile.scales.stride + tile.chunks[chunk].group;
        ChunkFloats weights;
        Format::decode(tile, codes + chunk * Format::kChunkBytes, {scale, scale + 1}, weights);
        store(weights, to + chunk * kChunk);
      }
    }
  }

  // Decodes a copy of the chunk once for each of its groups, and keeps that group's lanes.
  static HWY_NOINLINE void expand_irregular(const CodeTile& tile, int row, int chunk, float* to) {
    const int inputs = std::min(kChunk, tile.inputs - chunk * kChunk);
    std::array<std::uint8_t, Format::kChunkBytes> codes{};
    const std::uint8_t* from =
        tile.codes + row * tile.row_stride + chunk * Format::kChunkBytes * tile.byte_stride;
    gather(from, DType::uint8, tile.byte_stride, ceil_div(inputs * Format::kChunkBytes, kChunk),
           codes.data());

    alignas(kCacheLine) std::array<float, kChunk> positions;
    for (int first = 0; first < kChunk; first += kLanes) {
      hn::Store(hn::Iota(kFloats, static_cast<float>(first)), kFloats, positions.data() + first);
      hn::Store(hn::Zero(kFloats), kFloats, to + first);
    }
    Format::arrange(positions.data());

    std::int64_t scale = row * tile.scales.stride + tile.chunks[chunk].group;
    for (int start = -((tile.group_offset + chunk * kChunk) % tile.group_size); start < inputs;
         start += tile.group_size, ++scale) {
      const Floats first = splat(static_cast<float>(start));
      const Floats end = splat(static_cast<float>(std::min(start + tile.group_size, inputs)));
      ChunkFloats weights;
      Format::decode(tile, codes.data(), {scale, scale}, weights);
      for (int vector = 0; vector < kChunkVectors; ++vector) {
        const Floats position = hn::Load(kFloats, positions.data() + vector * kLanes);
        const auto inside = hn::And(hn::Ge(position, first), hn::Lt(position, end));
        float* const lanes = to + vector * kLanes;
        hn::Store(hn::IfThenElse(inside, weights[vector], hn::Load(kFloats, lanes)), kFloats, lanes);
      }
    }
  }

  static void arrange(float* inputs, int count) {
    for (int first = 0; first < count; first += kChunk) Format::arrange(inputs + first);
  }
};

HWY_INLINE float float_scale(const CodeTile& tile, ScaleIndex index) {
  return static_cast<const float*>(tile.scales.values)[index.first_half];
}

HWY_INLINE std::uint8_t scale_byte(const CodeTile& tile, std::int64_t index) {
  return static_cast<const std::uint8_t*>(tile.scales.values)[index];
}

HWY_INLINE void scale_chunk(ChunkFloats& weights, float scale) {
  MOEKIT_UNROLL for (Floats& vector : weights) vector = hn::Mul(vector, splat(scale));
}

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
