#pragma once

// GCC 12 takes the undefined operands in its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "cpu/highway_targets.h"

// Highway 1.0 has no dot product of bytes, so these kernels name their instructions themselves.
#define MOEKIT_VNNI __attribute__((target("avx512f,avx512vl,avx512dq,avx512bw,avx512vbmi,avx512vnni")))
#define MOEKIT_VNNI_INLINE MOEKIT_VNNI inline __attribute__((always_inline))

namespace moekit::cpu::integer::avx512 {

// `load(four, row)` gives 32 bytes of row 4·four + row, of 16. Lane r of words[w] gets word w of row r.
template <typename Load>
MOEKIT_VNNI_INLINE void transpose(const Load& load, __m512i (&words)[8]) {
  __m512i quads[2][4];
  MOEKIT_UNROLL for (int half = 0; half < 2; ++half) {
    __m512i rows[4];
    MOEKIT_UNROLL for (int row = 0; row < 4; ++row) {
      rows[row] = _mm512_inserti64x4(_mm512_castsi256_si512(load(2 * half, row)), load(2 * half + 1, row), 1);
    }
    const __m512i low[] = {_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3])};
    const __m512i high[] = {_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3])};
    quads[half][0] = _mm512_unpacklo_epi64(low[0], low[1]);
    quads[half][1] = _mm512_unpackhi_epi64(low[0], low[1]);
    quads[half][2] = _mm512_unpacklo_epi64(high[0], high[1]);
    quads[half][3] = _mm512_unpackhi_epi64(high[0], high[1]);
  }
  MOEKIT_UNROLL for (int word = 0; word < 4; ++word) {
    words[word] = _mm512_shuffle_i32x4(quads[0][word], quads[1][word], 0x88);
    words[word + 4] = _mm512_shuffle_i32x4(quads[0][word], quads[1][word], 0xDD);
  }
}

}  // namespace moekit::cpu::integer::avx512
