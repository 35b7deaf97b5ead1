#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/highway_targets.h"

// Highway 1.0 has no dot product of bytes, so these kernels name their instructions themselves.
#define MOEKIT_AVX2 __attribute__((target("avx2,fma,f16c")))
#define MOEKIT_AVX2_INLINE MOEKIT_AVX2 inline __attribute__((always_inline))

namespace moekit::cpu::integer::avx2 {

// A vector holds half of a tile's rows.
inline constexpr int kLanes = 8;
inline constexpr int kDigitBits = 7;

// 16 bytes of each of kLanes rows. Lane r of words[w] holds word w of row r.
using Words = __m256i[4];

MOEKIT_AVX2_INLINE void transpose(const std::uint8_t* first, std::int64_t stride, Words& words) {
  const std::uint8_t* fifth = first + 4 * stride;
  // Two bases reach all the rows. GCC would rather keep an offset for each, and spill them.
  asm("" : "+r"(first), "+r"(fifth));
  __m256i rows[4];
  MOEKIT_UNROLL for (int row = 0; row < 4; ++row) {
    rows[row] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(fifth + row * stride),
                                    reinterpret_cast<const __m128i*>(first + row * stride));
  }
  const __m256i low[] = {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])};
  const __m256i high[] = {_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])};
  words[0] = _mm256_unpacklo_epi64(low[0], low[1]);
  words[1] = _mm256_unpackhi_epi64(low[0], low[1]);
  words[2] = _mm256_unpacklo_epi64(high[0], high[1]);
  words[3] = _mm256_unpackhi_epi64(high[0], high[1]);
}

}  // namespace moekit::cpu::integer::avx2
