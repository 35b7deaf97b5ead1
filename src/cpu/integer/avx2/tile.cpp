#ifdef __x86_64__

#include <algorithm>
#include <bit>

#include "cpu/integer/avx2/vectors.h"
#include "cpu/integer/kernels.h"
#include "layer/codecs.h"

namespace moekit::cpu::integer::avx2 {
namespace {

// One transposition covers a part of a step.
constexpr int kParts = 2;
constexpr int kPart = kStep / kParts;
constexpr int kPartBytes = kStepBytes / kParts;
// Each token of a pass needs a register for each digit.
constexpr int kMostPassTokens = 3;

// Has the value made here. Left to itself, GCC puts off the additions until their operands spill.
MOEKIT_AVX2_INLINE __m256i pinned(__m256i value) {
  asm volatile("" : "+x"(value));
  return value;
}

// Takes kLanes rows of a tile through all its steps, for a few tokens.
template <int kBlocks, bool kLooksUp, bool kZeroPoints>
class Pass {
 public:
  template <int kTokens>
  static MOEKIT_AVX2 void run(const Tile& tile, int row, int first_token, float* sums) {
    const std::int64_t stride = tile.row_stride;
    const std::uint8_t* codes = tile.codes + row * stride;
    const std::uint8_t* const last_part = codes + tile.steps * kStepBytes - kPartBytes;
    const __m256i table = table_of(tile);
    // A step prefetches as much as it reads: in order if the rows adjoin, or else a line of half of them.
    const bool adjoin = stride == tile.steps * kStepBytes;
    const std::uintptr_t line_stride = adjoin ? kCacheLine : stride;
    const std::uintptr_t after_odd_steps = adjoin ? 0 : kCacheLine - kLanes * stride;
    std::uintptr_t ahead = tile.ahead + row * stride;
    const std::int16_t* groups = tile.groups;
    __m256 totals[kTokens];
    MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
      totals[token] = _mm256_load_ps(sums + (first_token + token) * kSumsStride + row);
    }
    Words next;
    transpose(codes, stride, next);
    for (int step = 0; step < tile.steps; ++step, groups += kBlocks) {
      const SplitStep* const split = tile.split + step * tile.tokens->count + first_token;
      MOEKIT_UNROLL for (int part = 0; part < kParts; ++part) {
        MOEKIT_UNROLL for (int line = 0; line < 2; ++line, ahead += line_stride) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        }
        const Words words{next[0], next[1], next[2], next[3]};
        codes = std::min(codes + kPartBytes, last_part);
        // The next transposition hides behind these products, if they leave it the registers.
        if (kTokens < kMostPassTokens) transpose_now(codes, stride, next);
        add_part(tile, row, part, words, table, groups, split, totals);
        if (kTokens == kMostPassTokens) transpose_now(codes, stride, next);
      }
      if (step % 2 != 0) ahead += after_odd_steps;
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        if (split[token].leftovers != 0) [[unlikely]]
          totals[token] =
              add_leftovers(tile, row, step, first_token + token, split[token].leftovers, totals[token]);
      }
    }
    MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
      _mm256_store_ps(sums + (first_token + token) * kSumsStride + row, totals[token]);
    }
  }

 private:
  static constexpr int kPartBlocks = kBlocks / kParts;

  static MOEKIT_AVX2_INLINE void transpose_now(const std::uint8_t* codes, std::int64_t stride, Words& words) {
    transpose(codes, stride, words);
    MOEKIT_UNROLL for (__m256i& word : words) word = pinned(word);
  }

  static MOEKIT_AVX2_INLINE __m256i table_of(const Tile& tile) {
    return _mm256_broadcastsi128_si256(
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(tile.levels->levels.data())));
  }

  // Of the low nibble of each byte.
  static MOEKIT_AVX2_INLINE __m256i levels_of(__m256i codes, __m256i table) {
    const __m256i nibbles = _mm256_and_si256(codes, _mm256_set1_epi8(0x0F));
    return kLooksUp ? _mm256_shuffle_epi8(table, nibbles) : nibbles;
  }

  static MOEKIT_AVX2_INLINE __m256 lanes_of(const Column& column, int row) {
    return _mm256_load_ps(column.rows.data() + row);
  }

  // Σ (level − offset)·integer over a block. 16 products of a level and a digit fit in 16 bits.
  template <int kTokens>
  static MOEKIT_AVX2_INLINE void sum_block(int block, const Words& words, __m256i table,
                                           const SplitStep* split, __m256 (&exact)[kTokens]) {
    constexpr int kWords = 8 / kBlocks;
    __m256i sums[kTokens][kDigits];
    MOEKIT_UNROLL for (int index = 0; index < 2 * kWords; ++index) {
      const int word = block * kWords + index / 2;
      const int quad = word / 4 * 8 + word % 4 + index % 2 * 4;
      const __m256i levels =
          levels_of(index % 2 == 0 ? words[word % 4] : _mm256_srli_epi16(words[word % 4], 4), table);
      MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
        MOEKIT_UNROLL for (int digit = 0; digit < kDigits; ++digit) {
          const __m256i dots =
              _mm256_maddubs_epi16(levels, _mm256_set1_epi32(split[token].digits[quad][digit]));
          sums[token][digit] = pinned(index == 0 ? dots : _mm256_add_epi16(sums[token][digit], dots));
        }
      }
    }
    MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
      __m256i total = _mm256_set1_epi32(split[token].corrections[block * kMaxBlocks / kBlocks]);
      MOEKIT_UNROLL for (int digit = 0; digit < kDigits; ++digit) {
        const __m256i place = _mm256_set1_epi16(static_cast<std::int16_t>(1 << digit * kDigitBits));
        total = _mm256_add_epi32(total, _mm256_madd_epi16(sums[token][digit], place));
      }
      exact[token] = _mm256_cvtepi32_ps(total);
    }
  }

  template <int kTokens>
  static MOEKIT_AVX2_INLINE void add_part(const Tile& tile, int row, int part, const Words& words,
                                          __m256i table, const std::int16_t* groups, const SplitStep* split,
                                          __m256 (&totals)[kTokens]) {
    const int block = part * kPartBlocks;
    __m256 exact[kPartBlocks][kTokens];
    MOEKIT_UNROLL for (int index = 0; index < kPartBlocks; ++index) {
      sum_block(block + index, words, table, split, exact[index]);
    }
    const __m256 scale = lanes_of(tile.scales[groups[block]], row);
    MOEKIT_UNROLL for (int token = 0; token < kTokens; ++token) {
      const __m256 unit = _mm256_set1_ps(split[token].unit);
      __m256 sum = exact[0][token];
      if constexpr (kBlocks == kMaxBlocks) {
        // E4M3 scales are too small to make an integer overflow, so the unit can come last.
        sum = _mm256_fmadd_ps(exact[1][token], lanes_of(tile.scales[groups[block + 1]], row),
                              _mm256_mul_ps(sum, scale));
        totals[token] = _mm256_fmadd_ps(sum, unit, totals[token]);
      } else {
        if constexpr (kZeroPoints) {
          // int4's offset is 8, so this is the sum of the block's integers.
          const __m256i inputs = _mm256_set1_epi32(-split[token].corrections[2 * block] >> 3);
          sum = _mm256_fmadd_ps(lanes_of(tile.zero_points[groups[block]], row), _mm256_cvtepi32_ps(inputs),
                                sum);
        }
        totals[token] = _mm256_fmadd_ps(_mm256_mul_ps(sum, unit), scale, totals[token]);
      }
    }
  }

  // Inlined, this would take the registers of the loop that calls it.
  [[gnu::noinline]] static MOEKIT_AVX2 __m256 add_leftovers(const Tile& tile, int row, int step, int token,
                                                            std::uint64_t leftovers, __m256 total) {
    const auto* inputs =
        static_cast<const std::uint16_t*>(tile.tokens->rows[token]) + tile.first_input + step * kStep;
    const std::uint8_t* codes = tile.codes + row * tile.row_stride + step * kStepBytes;
    for (; leftovers != 0; leftovers &= leftovers - 1) {
      const unsigned input = input_of(std::countr_zero(leftovers));
      const int group = tile.groups[step * kBlocks + input * kBlocks / kStep];
      Words words;
      transpose(codes + input / kPart * kPartBytes, tile.row_stride, words);
      const __m256i lowest =
          _mm256_srlv_epi32(words[input / 8 % 4], _mm256_set1_epi32(static_cast<int>(input % 8 * 4)));
      const __m256i levels = _mm256_and_si256(levels_of(lowest, table_of(tile)), _mm256_set1_epi32(0xFF));
      __m256 weight =
          _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_sub_epi32(levels, _mm256_set1_epi32(tile.levels->offset))),
                        _mm256_set1_ps(tile.levels->unit));
      if constexpr (kZeroPoints) weight = _mm256_add_ps(weight, lanes_of(tile.zero_points[group], row));
      weight = _mm256_mul_ps(weight, lanes_of(tile.scales[group], row));
      total = _mm256_fmadd_ps(weight, _mm256_castsi256_ps(_mm256_set1_epi32(inputs[input] << 16)), total);
    }
    return total;
  }
};

template <typename Kernel>
void run_passes(const Tile& tile, float* sums) {
  static constexpr std::array kKernels{Kernel::template run<1>, Kernel::template run<2>,
                                       Kernel::template run<3>};
  for (int row = 0; row < kRows; row += kLanes) {
    for (int token = 0; token < tile.tokens->count; token += kMostPassTokens) {
      kKernels[std::min(kMostPassTokens, tile.tokens->count - token) - 1](tile, row, token, sums);
    }
  }
}

}  // namespace

void multiply_tile(const Tile& tile, float* sums) {
  if (tile.levels->block == kStep / kMaxBlocks) return run_passes<Pass<kMaxBlocks, true, false>>(tile, sums);
  if (tile.levels->offset != Int4::kMiddle) return run_passes<Pass<2, true, false>>(tile, sums);
  // int4's codes are their own levels.
  if (tile.zero_points != nullptr) return run_passes<Pass<2, false, true>>(tile, sums);
  run_passes<Pass<2, false, false>>(tile, sums);
}

}  // namespace moekit::cpu::integer::avx2

#endif
