#ifdef __x86_64__

#include <bit>

#include "cpu/integer/avx512/vectors.h"
#include "cpu/integer/kernels.h"

namespace moekit::cpu::integer::avx512 {
namespace {

// A step's codes, eight inputs to a lane.
using Words = __m512i[8];
// A step's levels, a byte each, in the order of SplitStep::digits.
using Quads = __m512i[kQuads];

struct CodeRows {
  const std::uint8_t* fours[4];
  std::int64_t stride;

  MOEKIT_VNNI_INLINE __m256i operator()(int four, int row) const {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(fours[four] + row * stride));
  }
};

// The permute reads 6 bits of each index, so a table that repeats needs no mask.
MOEKIT_VNNI_INLINE void decode(const Words& words, __m512i table, Quads& quads) {
  MOEKIT_UNROLL for (int word = 0; word < 8; ++word) {
    const int even = word / 4 * 8 + word % 4;
    quads[even] = _mm512_permutexvar_epi8(words[word], table);
    quads[even + 4] = _mm512_permutexvar_epi8(_mm512_srli_epi32(words[word], 4), table);
  }
}

// GCC would broadcast with an instruction of its own, and move the sums between registers.
MOEKIT_VNNI_INLINE void add_dots(__m512i& sums, __m512i levels, const std::int32_t& digits) {
  asm volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(levels), "m"(digits));
}

// Σ (level − offset)·integer over each block. It is exact: a sum that wraps around on the way comes back.
template <int kBlocks>
MOEKIT_VNNI_INLINE void sum_blocks(const Quads& quads, const SplitStep& step, __m512i (&totals)[kBlocks]) {
  // Enough sums are under way to hide a dot product's latency. With four blocks, the highest digit can go
  // first and share its sum with the next.
  constexpr bool kShares = kBlocks == kMaxBlocks;
  constexpr int kWords = 8 / kBlocks;
  __m512i sums[kBlocks][kDigits];
  MOEKIT_UNROLL for (int block = 0; block < kBlocks; ++block) {
    sums[block][0] = _mm512_set1_epi32(step.corrections[block * kMaxBlocks / kBlocks]);
    sums[block][1] = sums[block][2] = _mm512_setzero_si512();
  }
  MOEKIT_UNROLL for (int pass = 0; pass < (kShares ? 2 : 1); ++pass) {
    MOEKIT_UNROLL for (int index = 0; index < 2 * kWords; ++index) {
      MOEKIT_UNROLL for (int block = 0; block < kBlocks; ++block) {
        const int word = block * kWords + index / 2;
        const int quad = word / 4 * 8 + word % 4 + index % 2 * 4;
        MOEKIT_UNROLL for (int digit = 0; digit < kDigits; ++digit) {
          if (kShares && (digit == 2) != (pass == 0)) continue;
          add_dots(sums[block][digit], quads[quad], step.digits[quad][digit]);
        }
        if (kShares && pass == 0) sums[block][1] = _mm512_slli_epi32(sums[block][2], 8);
      }
    }
  }
  MOEKIT_UNROLL for (int block = 0; block < kBlocks; ++block) {
    totals[block] = _mm512_add_epi32(sums[block][0], _mm512_slli_epi32(sums[block][1], 8));
    if (!kShares) totals[block] = _mm512_add_epi32(totals[block], _mm512_slli_epi32(sums[block][2], 16));
  }
}

template <int kBlocks, bool kZeroPoints>
class TileKernel {
 public:
  static MOEKIT_VNNI void run(const Tile& tile, float* sums) {
    const __m128i levels = _mm_loadu_si128(reinterpret_cast<const __m128i*>(tile.levels->levels.data()));
    const __m512i table = _mm512_broadcast_i32x4(levels);
    const __m512 values =
        _mm512_mul_ps(_mm512_cvtepi32_ps(_mm512_sub_epi32(_mm512_cvtepu8_epi32(levels),
                                                          _mm512_set1_epi32(tile.levels->offset))),
                      _mm512_set1_ps(tile.levels->unit));
    const std::int64_t stride = tile.row_stride;
    CodeRows rows{{tile.codes, tile.codes + 4 * stride, tile.codes + 8 * stride, tile.codes + 12 * stride},
                  stride};
    // A step prefetches as much as it reads: in order if the rows adjoin, or else a line of half of them.
    const bool adjoin = stride == tile.steps * kStepBytes;
    const std::uintptr_t line_stride = adjoin ? kCacheLine : stride;
    const std::uintptr_t after_odd_steps = adjoin ? 0 : kCacheLine - kRows * stride;
    std::uintptr_t ahead = tile.ahead;
    const SplitStep* split = tile.split;
    float* const end = sums + tile.tokens->count * kSumsStride;
    for (int step = 0; step < tile.steps; ++step) {
      MOEKIT_UNROLL for (int line = 0; line < kRows / 2; ++line, ahead += line_stride) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      }
      if (step % 2 != 0) ahead += after_odd_steps;
      Words words;
      transpose(rows, words);
      Quads quads;
      decode(words, table, quads);
      MOEKIT_UNROLL for (const std::uint8_t*& four : rows.fours) four += kStepBytes;
      const std::int16_t* groups = tile.groups + step * kBlocks;
      __m512 scales[kBlocks];
      MOEKIT_UNROLL for (int block = 0; block < kBlocks; ++block) {
        scales[block] = _mm512_load_ps(tile.scales + groups[block]);
      }
      float* token_sums = sums;
      do {
        add_step(tile, groups, quads, scales, *split++, token_sums);
      } while ((token_sums += kSumsStride) < end);
      if (tile.unfinished[step] != 0) add_leftovers(tile, step, words, values, sums);
    }
  }

 private:
  static MOEKIT_VNNI_INLINE void add_step(const Tile& tile, const std::int16_t* groups, const Quads& quads,
                                          const __m512 (&scales)[kBlocks], const SplitStep& step,
                                          float* sums) {
    __m512i totals[kBlocks];
    sum_blocks(quads, step, totals);
    const __m512 unit = _mm512_set1_ps(step.unit);
    __m512 sum = _mm512_load_ps(sums);
    if constexpr (kBlocks == kMaxBlocks) {
      // E4M3 scales are too small to make an integer overflow, so the unit can come last.
      __m512 scaled = _mm512_mul_ps(_mm512_cvtepi32_ps(totals[0]), scales[0]);
      MOEKIT_UNROLL for (int block = 1; block < kBlocks; ++block) {
        scaled = _mm512_fmadd_ps(_mm512_cvtepi32_ps(totals[block]), scales[block], scaled);
      }
      sum = _mm512_fmadd_ps(scaled, unit, sum);
    } else {
      MOEKIT_UNROLL for (int block = 0; block < kBlocks; ++block) {
        __m512 total = _mm512_cvtepi32_ps(totals[block]);
        if constexpr (kZeroPoints) {
          // int4's offset is 8, so this is the sum of the block's integers.
          const __m512i inputs = _mm512_set1_epi32(-step.corrections[2 * block] >> 3);
          total = _mm512_fmadd_ps(_mm512_load_ps(tile.zero_points + groups[block]),
                                  _mm512_cvtepi32_ps(inputs), total);
        }
        sum = _mm512_fmadd_ps(_mm512_mul_ps(total, unit), scales[block], sum);
      }
    }
    _mm512_store_ps(sums, sum);
  }

  static MOEKIT_VNNI_INLINE void add_leftovers(const Tile& tile, int step, const Words& words, __m512 values,
                                               float* sums) {
    for (std::uint64_t tokens = tile.unfinished[step]; tokens != 0; tokens &= tokens - 1) {
      const int token = std::countr_zero(tokens);
      const auto* inputs =
          static_cast<const std::uint16_t*>(tile.tokens->rows[token]) + tile.first_input + step * kStep;
      __m512 sum = _mm512_load_ps(sums + token * kSumsStride);
      for (std::uint64_t left = tile.split[step * tile.tokens->count + token].leftovers; left != 0;
           left &= left - 1) {
        const unsigned input = input_of(std::countr_zero(left));
        const int group = tile.groups[step * kBlocks + input * kBlocks / kStep];
        __m512 weight = _mm512_permutexvar_ps(
            _mm512_srlv_epi32(words[input / 8], _mm512_set1_epi32(static_cast<int>(input % 8 * 4))), values);
        if constexpr (kZeroPoints) weight = _mm512_add_ps(weight, _mm512_load_ps(tile.zero_points + group));
        weight = _mm512_mul_ps(weight, _mm512_load_ps(tile.scales + group));
        sum = _mm512_fmadd_ps(weight, _mm512_castsi512_ps(_mm512_set1_epi32(inputs[input] << 16)), sum);
      }
      _mm512_store_ps(sums + token * kSumsStride, sum);
    }
  }
};

}  // namespace

void multiply_tile(const Tile& tile, float* sums) {
  if (tile.levels->block == kStep / kMaxBlocks) return TileKernel<kMaxBlocks, false>::run(tile, sums);
  if (tile.zero_points != nullptr) return TileKernel<2, true>::run(tile, sums);
  TileKernel<2, false>::run(tile, sums);
}

}  // namespace moekit::cpu::integer::avx512

#endif
