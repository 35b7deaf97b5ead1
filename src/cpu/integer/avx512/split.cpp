#ifdef __x86_64__

#include "cpu/integer/avx512/vectors.h"
#include "cpu/integer/kernels.h"

namespace moekit::cpu::integer::avx512 {
namespace {

// Integers stay under 2^22, so that 32 products with levels of up to 12 fit in a lane.
constexpr int kIntegerBits = 22;

// From 16 integers to the digits of their four quads.
constexpr std::array<std::uint8_t, 64> kDigitOrder = [] {
  std::array<std::uint8_t, 64> order{};
  for (int byte = 0; byte < 4 * kDigits * 4; ++byte) {
    order[byte] = (byte / (4 * kDigits) * 4 + byte % 4) * 4 + byte / 4 % kDigits;
  }
  return order;
}();

MOEKIT_VNNI_INLINE int largest_exponent(const __m512i (&pairs)[2]) {
  const __m512i both = _mm512_max_epu16(_mm512_slli_epi16(pairs[0], 1), _mm512_slli_epi16(pairs[1], 1));
  const __m256i half = _mm256_max_epu16(_mm512_castsi512_si256(both), _mm512_extracti64x4_epi64(both, 1));
  const __m128i eight = _mm_max_epu16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
  return ~_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_xor_si128(eight, _mm_set1_epi32(-1)))) >> 8 & 0xFF;
}

// Each of `sums` covers 32 inputs, with the first 16 in its lower half.
MOEKIT_VNNI_INLINE void store_corrections(const Levels& levels, const __m512i (&sums)[2], SplitStep& step) {
  __m512i total = _mm512_add_epi32(_mm512_shuffle_i32x4(sums[0], sums[1], 0x88),
                                   _mm512_shuffle_i32x4(sums[0], sums[1], 0xDD));
  total = _mm512_add_epi32(total, _mm512_shuffle_epi32(total, _MM_PERM_BADC));
  total = _mm512_add_epi32(total, _mm512_shuffle_epi32(total, _MM_PERM_CDAB));
  __m128i four = _mm512_castsi512_si128(_mm512_permutexvar_epi32(_mm512_set4_epi32(12, 8, 4, 0), total));
  if (levels.block == 32) four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0xB1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(step.corrections.data()),
                   _mm_mullo_epi32(four, _mm_set1_epi32(-levels.offset)));
}

}  // namespace

MOEKIT_VNNI void split_step(const Levels& levels, const std::uint16_t* inputs, SplitStep& step) {
  const __m512i pairs[] = {_mm512_loadu_si512(inputs), _mm512_loadu_si512(inputs + kStep / 2)};
  const StepUnit shared = unit_for(largest_exponent(pairs), kIntegerBits);
  const __m512 unit = _mm512_set1_ps(shared.unit);
  const __m512 inverse = _mm512_set1_ps(shared.inverse);
  // Adding this and flipping the same bits makes the two lower bytes signed.
  const __m512i borrow = _mm512_set1_epi32(0x8080);
  const __m512i order = _mm512_loadu_si512(kDigitOrder.data());
  __m512i sums[2] = {};
  std::uint64_t exact_inputs = 0;
  MOEKIT_UNROLL for (int part = 0; part < 4; ++part) {
    const __m512 values =
        _mm512_castsi512_ps(part % 2 == 0 ? _mm512_slli_epi32(pairs[part / 2], 16)
                                          : _mm512_and_si512(pairs[part / 2], _mm512_set1_epi32(~0xFFFF)));
    const __m512i rounded = _mm512_cvttps_epi32(_mm512_mul_ps(values, inverse));
    const __mmask16 exact =
        _mm512_cmp_ps_mask(_mm512_mul_ps(_mm512_cvtepi32_ps(rounded), unit), values, _CMP_EQ_OQ);
    const __m512i integers = _mm512_maskz_mov_epi32(exact, rounded);
    const __m512i bytes = _mm512_xor_si512(_mm512_add_epi32(integers, borrow), borrow);
    _mm512_mask_storeu_epi32(&step.digits[4 * part], 0x0FFF, _mm512_permutexvar_epi8(order, bytes));
    sums[part / 2] = _mm512_add_epi32(sums[part / 2], integers);
    exact_inputs |= std::uint64_t{exact} << 16 * part;
  }
  store_corrections(levels, sums, step);
  step.leftovers = ~exact_inputs;
  step.unit = shared.unit * levels.unit;
}

}  // namespace moekit::cpu::integer::avx512

#endif
