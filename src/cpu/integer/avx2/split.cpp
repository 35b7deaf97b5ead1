#ifdef __x86_64__

#include "cpu/integer/avx2/vectors.h"
#include "cpu/integer/kernels.h"

namespace moekit::cpu::integer::avx2 {
namespace {

// One bit of the digits goes to the sign.
constexpr int kIntegerBits = kDigits * kDigitBits - 1;
// A vector holds 16 inputs.
constexpr int kVectors = kStep / 16;

MOEKIT_AVX2_INLINE int largest_exponent(const __m256i (&pairs)[kVectors]) {
  __m256i most = _mm256_setzero_si256();
  MOEKIT_UNROLL for (const __m256i& sixteen : pairs) {
    most = _mm256_max_epu16(most, _mm256_slli_epi16(sixteen, 1));
  }
  const __m128i eight = _mm_max_epu16(_mm256_castsi256_si128(most), _mm256_extracti128_si256(most, 1));
  return ~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(eight, _mm_set1_epi32(-1)))) >> 8 & 0xFF;
}

// Writes the digits of two quads. The lower two are from -64 to 63, and the highest from -64 to 64.
MOEKIT_AVX2_INLINE void store_digits(__m256i integers, std::array<std::int32_t, kDigits>* quads) {
  const __m256i raised = _mm256_add_epi32(integers, _mm256_set1_epi32(64 + (64 << kDigitBits)));
  const __m256i fields = _mm256_or_si256(
      _mm256_or_si256(_mm256_and_si256(raised, _mm256_set1_epi32(0x7F)),
                      _mm256_and_si256(_mm256_slli_epi32(raised, 1), _mm256_set1_epi32(0x7F00))),
      _mm256_and_si256(_mm256_slli_epi32(raised, 2), _mm256_set1_epi32(0xFF0000)));
  const __m128i by_digit = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_sub_epi8(fields, _mm256_set1_epi32(0x4040)),
                                            _mm256_broadcastsi128_si256(by_digit));
  const __m256i adjacent = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 3, 7));
  auto* const to = reinterpret_cast<__m128i*>(quads);
  _mm_storeu_si128(to, _mm256_castsi256_si128(adjacent));
  _mm_storel_epi64(to + 1, _mm256_extracti128_si256(adjacent, 1));
}

MOEKIT_AVX2_INLINE void store_corrections(const Levels& levels, const __m256i (&sums)[kVectors],
                                          SplitStep& step) {
  const __m256i halves =
      _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
  __m128i four = _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  if (levels.block == 32) four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0xB1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(step.corrections.data()),
                   _mm_mullo_epi32(four, _mm_set1_epi32(-levels.offset)));
}

}  // namespace

MOEKIT_AVX2 void split_step(const Levels& levels, const std::uint16_t* inputs, SplitStep& step) {
  __m256i pairs[kVectors];
  MOEKIT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    pairs[vector] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(inputs) + vector);
  }
  const StepUnit shared = unit_for(largest_exponent(pairs), kIntegerBits);
  const __m256 unit = _mm256_set1_ps(shared.unit);
  const __m256 inverse = _mm256_set1_ps(shared.inverse);
  __m256i sums[kVectors] = {};
  std::uint64_t exact_inputs = 0;
  MOEKIT_UNROLL for (int vector = 0; vector < kVectors; ++vector) {
    MOEKIT_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const __m256 values =
          _mm256_castsi256_ps(odd == 0 ? _mm256_slli_epi32(pairs[vector], 16)
                                       : _mm256_and_si256(pairs[vector], _mm256_set1_epi32(~0xFFFF)));
      const __m256i rounded = _mm256_cvttps_epi32(_mm256_mul_ps(values, inverse));
      const __m256 exact =
          _mm256_cmp_ps(_mm256_mul_ps(_mm256_cvtepi32_ps(rounded), unit), values, _CMP_EQ_OQ);
      const __m256i integers = _mm256_and_si256(_mm256_castps_si256(exact), rounded);
      const int quad = vector / 2 * 8 + vector % 2 * 2 + odd * 4;
      store_digits(integers, &step.digits[quad]);
      sums[vector] = _mm256_add_epi32(sums[vector], integers);
      exact_inputs |= static_cast<std::uint64_t>(_mm256_movemask_ps(exact)) << 4 * quad;
    }
  }
  store_corrections(levels, sums, step);
  step.leftovers = ~exact_inputs;
  step.unit = shared.unit * levels.unit;
}

}  // namespace moekit::cpu::integer::avx2

#endif
