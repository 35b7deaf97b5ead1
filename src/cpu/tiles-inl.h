#if defined(MOEKIT_CPU_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_TILES_INL_H
#undef MOEKIT_CPU_TILES_INL_H
#else
#define MOEKIT_CPU_TILES_INL_H
#endif

#include <algorithm>

#include "cpu/convert-inl.h"
#include "cpu/product.h"
#include "layer/integer.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

// A tile is up to 6 tokens by 4 vectors of weights: 24 accumulators, 4 weights, a token and a constant fit in
// 32 registers. With 16 registers it runs as two halves.
inline constexpr int kTileVectors = kTileRows;

constexpr int vectors_at_once(int tokens) {
  return (tokens + 1) * kTileVectors + 2 <= kRegisters ? kTileVectors : kTileVectors / 2;
}

// Weights that a later tile will need: `count` runs, `stride` bytes apart, each as long as this tile's.
// A tile pulls them into L2 between its multiplies. The hardware's own prefetch would stop at each page, and
// would idle while weights that are in cache serve further tokens.
struct Ahead {
  // An integer, since a run may reach past the tensor.
  std::uintptr_t start = 0;
  std::uintptr_t stride = 0;
  int count = 0;
};

template <int kBytes>
HWY_INLINE void prefetch(std::uintptr_t address) {
  MOEKIT_UNROLL for (int offset = 0; offset < kBytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
  }
}

template <WeightFormat Format>
struct TileArguments {
  const typename Format::Stored* weights;
  // Along the dimension whose elements are not adjacent.
  std::int64_t stride;
  // The number of inputs: a multiple of the tile's kStep.
  int depth;
  // The tokens' inputs as fp32, in rows the tile's kMaxDepth apart.
  const float* panel;
  // Added to.
  float* sums;
  Ahead ahead;
};

// For [out, in] weights. Lanes run along the inputs, and are added up at the end.
template <WeightFormat Format>
struct DotTile {
  static constexpr bool kInputsAdjacent = true;
  static constexpr int kOutputs = kTileVectors;
  // Inputs between prefetches, and the most inputs in one call of `run`.
  static constexpr int kStep = 32;
  static constexpr int kMaxDepth = kDotDepth;
  static constexpr int kMaxBlockInputs = 4 * kMaxDepth;
  static constexpr int kBlockOutputs = 64;
  static constexpr bool kFetchesFar = false;

  // A few tokens wait for memory, which is fastest over whole rows. More need their panel to stay in L1.
  static constexpr int block_inputs(int tokens, int depth) {
    return tokens <= 4 ? kMaxBlockInputs / kMaxDepth * depth : depth;
  }

  // Puts a token's inputs in the order in which the format widens weights.
  static HWY_INLINE void pack(const void* row, DType type, std::int64_t first, int count, float* to) {
    if (type == Format::kType && count % kStep == 0) {
      const auto* from = static_cast<const typename Format::Stored*>(row) + first;
      for (int input = 0; input < count; input += 2 * kLanes) {
        hn::Store(Format::widen(from + input, 0), kFloats, to + input);
        hn::Store(Format::widen(from + input, 1), kFloats, to + input + kLanes);
      }
      return;
    }
    const int padded = round_up(count, kStep);
    widen_row(row, type, first, count, to);
    std::fill(to + count, to + padded, 0.0F);
    if constexpr (Format::kAlternates) {
      for (int input = 0; input < padded; input += 2 * kLanes) {
        Floats even;
        Floats odd;
        hn::LoadInterleaved2(kFloats, to + input, even, odd);
        hn::Store(even, kFloats, to + input);
        hn::Store(odd, kFloats, to + input + kLanes);
      }
    }
  }

  template <int kTokens>
  static HWY_NOINLINE void run(const TileArguments<Format>& tile) {
    constexpr int kRows = vectors_at_once(kTokens);
    constexpr int kStepBytes = kStep * sizeof(*tile.weights);
    const std::int64_t stride = tile.stride;
    const Ahead ahead = tile.ahead;
    Floats totals[kTokens][kTileVectors];
    for (int first_row = 0; first_row < kTileVectors; first_row += kRows) {
      Floats sums[kTokens][kRows];
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) sums[token][row] = hn::Zero(kFloats);
      }
      const auto* weights = tile.weights + first_row * stride;
      // Several rows at a time, since memory serves a few streams faster than one.
      const int first_ahead = ahead.count * first_row / kTileVectors;
      const int rows_ahead = ahead.count * (first_row + kRows) / kTileVectors - first_ahead;
      std::uintptr_t next = ahead.start + first_ahead * ahead.stride;
      const float* const end = tile.panel + tile.depth;
      for (const float* inputs = tile.panel; inputs < end;
           inputs += kStep, weights += kStep, next += kStepBytes) {
        MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) {
          if (row < rows_ahead) prefetch<kStepBytes>(next + row * ahead.stride);
        }
        _Pragma("GCC unroll 2") for (int pair = 0; pair < kStep; pair += 2 * kLanes) {
          MOEKIT_UNROLL for (int half = 0; half < 2; ++half) {
            Floats widened[kRows];
            MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) {
              widened[row] = Format::widen(weights + row * stride + pair, half);
            }
            MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
              const Floats x = hn::Load(kFloats, inputs + token * kMaxDepth + pair + half * kLanes);
              MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) {
                accumulate(sums[token][row], widened[row], x);
              }
            }
            // Makes the next half load its weights again: holding them would spill accumulators.
            asm volatile("" ::: "memory");
          }
        }
      }
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        MOEKIT_UNROLL for (int row = 0; row < kRows; ++row) totals[token][first_row + row] = sums[token][row];
      }
    }
    float* const out = tile.sums;
    MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
      add_lane_sums(totals[token], out + token * kSumsStride);
    }
  }

  static HWY_INLINE void finish(float* /*sums*/, int /*outputs*/) {}

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE void add_lane_sums(const Floats (&rows)[kTileVectors], float* sums) {
    MOEKIT_UNROLL for (int row = 0; row < kTileVectors; ++row) sums[row] += hn::GetLane(rows[row]);
  }
#else
  static HWY_INLINE Floats fold(Floats first, Floats second) {
    return hn::Add(hn::InterleaveLower(kFloats, first, second), hn::InterleaveUpper(kFloats, first, second));
  }

  template <typename Tag>
  static HWY_INLINE void add_quads(Tag tag, hn::Vec<Tag> quads, float* sums) {
    if constexpr (hn::MaxLanes(Tag()) == kTileVectors) {
      hn::StoreU(hn::Add(hn::LoadU(tag, sums), quads), tag, sums);
    } else {
      const hn::Half<Tag> half;
      add_quads(half, hn::Add(hn::LowerHalf(half, quads), hn::UpperHalf(half, quads)), sums);
    }
  }

  // Two folds leave a part of each row's sum in every group of four lanes.
  static HWY_INLINE void add_lane_sums(const Floats (&rows)[kTileVectors], float* sums) {
    add_quads(kFloats, fold(fold(rows[0], rows[2]), fold(rows[1], rows[3])), sums);
  }
#endif
};

// For [in, out] weights. Lanes run along the outputs, and each input is broadcast.
template <WeightFormat Format>
struct BroadcastTile {
  static constexpr bool kInputsAdjacent = false;
  static constexpr int kOutputs = kTileVectors * kLanes;
  static constexpr int kStep = 4;
  static constexpr int kMaxDepth = 32;
  static constexpr int kMaxBlockInputs = kMaxDepth;
  static constexpr int kBlockOutputs = kMaxProductOutputs;

  // Blocks are small and lie on many pages. A Xeon needs them whole and fetched two ahead, which slows a
  // Zen 3.
  static constexpr bool kFetchesFar = HWY_TARGET == HWY_AVX3;

  // Each input is a stream from memory. More of them at once spare many tokens the reloading of their sums.
  static constexpr int block_inputs(int tokens, int depth) {
    return !kFetchesFar && tokens <= 2 * kTileTokens ? std::min(16, depth) : depth;
  }

  static HWY_INLINE void pack(const void* row, DType type, std::int64_t first, int count, float* to) {
    widen_row(row, type, first, count, to);
    if (count < kStep) std::fill(to + count, to + kStep, 0.0F);
  }

  template <int kTokens>
  static HWY_NOINLINE void run(const TileArguments<Format>& tile) {
    constexpr int kColumns = vectors_at_once(kTokens);
    const std::int64_t stride = tile.stride;
    Ahead ahead = tile.ahead;
    const int runs_per_step = ceil_div(ahead.count * (kStep * kColumns / kTileVectors), tile.depth);
    for (int first = 0; first < kOutputs; first += kColumns * kLanes) {
      float* const totals = tile.sums + first;
      Floats sums[kTokens][kColumns];
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        MOEKIT_UNROLL for (int column = 0; column < kColumns; ++column) {
          sums[token][column] = hn::Load(kFloats, totals + token * kSumsStride + column * kLanes);
        }
      }
      const auto* weights = tile.weights + first;
      const float* const end = tile.panel + tile.depth;
      for (const float* inputs = tile.panel; inputs < end; inputs += kStep) {
        for (int run = 0; run < runs_per_step && ahead.count > 0; ++run, --ahead.count) {
          prefetch<kOutputs * sizeof(*weights)>(ahead.start);
          ahead.start += ahead.stride;
        }
        _Pragma("GCC unroll 1") for (int input = 0; input < kStep; ++input, weights += stride) {
          Floats widened[kColumns];
          MOEKIT_UNROLL for (int column = 0; column < kColumns; ++column) {
            widened[column] = Format::widen(weights + column / 2 * 2 * kLanes, column % 2);
          }
          MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
            const Floats x = splat(inputs[token * kMaxDepth + input]);
            MOEKIT_UNROLL for (int column = 0; column < kColumns; ++column) {
              accumulate(sums[token][column], widened[column], x);
            }
          }
        }
      }
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        MOEKIT_UNROLL for (int column = 0; column < kColumns; ++column) {
          hn::Store(sums[token][column], kFloats, totals + token * kSumsStride + column * kLanes);
        }
      }
    }
  }

  // Puts a token's sums, which follow the format's order, into the order of the outputs.
  static HWY_INLINE void finish(float* sums, int outputs) {
    if constexpr (Format::kAlternates) {
      for (float* pair = sums; pair < sums + outputs; pair += 2 * kLanes) {
        hn::StoreInterleaved2(hn::Load(kFloats, pair), hn::Load(kFloats, pair + kLanes), kFloats, pair);
      }
    }
  }
};

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
