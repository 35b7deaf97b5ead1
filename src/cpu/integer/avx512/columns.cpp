#ifdef __x86_64__

#include <algorithm>

#include "cpu/integer/avx512/vectors.h"
#include "cpu/integer/kernels.h"
#include "layer/codecs.h"

namespace moekit::cpu::integer::avx512 {
namespace {

// Each type makes columns of a transposed word: as many as the word holds.
struct Floats {
  static constexpr int kPerWord = 1;

  static MOEKIT_VNNI_INLINE void store(__m512i word, Column* to) { _mm512_store_si512(to, word); }
};

struct Bf16Pairs {
  static constexpr int kPerWord = 2;

  static MOEKIT_VNNI_INLINE void store(__m512i word, Column* to) {
    _mm512_store_si512(to, _mm512_slli_epi32(word, 16));
    _mm512_store_si512(to + 1, _mm512_and_si512(word, _mm512_set1_epi32(~0xFFFF)));
  }
};

struct Fp16Pairs {
  static constexpr int kPerWord = 2;
  static constexpr std::array<std::uint16_t, 32> kEvenThenOdd = [] {
    std::array<std::uint16_t, 32> order{};
    for (int half = 0; half < 32; ++half) order[half] = half % 16 * 2 + half / 16;
    return order;
  }();

  static MOEKIT_VNNI_INLINE void store(__m512i word, Column* to, int apart = 1) {
    const __m512i halves = _mm512_permutexvar_epi16(_mm512_loadu_si512(kEvenThenOdd.data()), word);
    _mm512_store_ps(to, _mm512_cvtph_ps(_mm512_castsi512_si256(halves)));
    _mm512_store_ps(to + apart, _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1)));
  }
};

struct E8M0Bytes {
  static constexpr int kPerWord = 4;

  static MOEKIT_VNNI_INLINE void store(__m512i word, Column* to) {
    const __m512i placed[] = {_mm512_slli_epi32(word, 23), _mm512_slli_epi32(word, 15),
                              _mm512_slli_epi32(word, 7), _mm512_srli_epi32(word, 1)};
    MOEKIT_UNROLL for (int byte = 0; byte < kPerWord; ++byte) {
      // The byte 0 is a subnormal. The byte 255 comes out as infinity, which a product with 0 turns into NaN.
      const __m512i exponent = _mm512_and_si512(placed[byte], _mm512_set1_epi32(0x7F800000));
      const __m512 scale = _mm512_castsi512_ps(_mm512_max_epi32(exponent, _mm512_set1_epi32(0x00400000)));
      _mm512_store_ps(to + byte, _mm512_fmadd_ps(scale, _mm512_setzero_ps(), scale));
    }
  }
};

// Moved into place, a code is an fp16 that is 256 times smaller.
struct E4M3Bytes {
  static constexpr int kPerWord = 4;

  static MOEKIT_VNNI_INLINE void store(__m512i word, Column* to) {
    const __m512i upper[] = {_mm512_slli_epi16(word, 8), _mm512_and_si512(word, _mm512_set1_epi16(~0xFF))};
    MOEKIT_UNROLL for (int byte = 0; byte < 2; ++byte) {
      const __m512i placed = _mm512_srai_epi16(upper[byte], 1);
      // Bit 14 is now a copy of the sign. It has to be 1 for NaN alone, the one code that carries into it.
      const __m512i carried = _mm512_add_epi16(placed, _mm512_set1_epi16(0x80));
      Fp16Pairs::store(_mm512_xor_si512(placed, _mm512_and_si512(carried, _mm512_set1_epi16(0x4000))),
                       to + byte, 2);
    }
  }
};

struct ZeroPoints {
  static constexpr int kPerWord = 4;

  static MOEKIT_VNNI_INLINE void store(__m512i word, Column* to) {
    MOEKIT_UNROLL for (int byte = 0; byte < kPerWord; ++byte, word = _mm512_srli_epi32(word, 8)) {
      const __m512i point = _mm512_and_si512(word, _mm512_set1_epi32(0xFF));
      _mm512_store_ps(to + byte,
                      _mm512_cvtepi32_ps(_mm512_sub_epi32(_mm512_set1_epi32(Int4::kMiddle), point)));
    }
  }
};

struct MaskedRows {
  const std::uint8_t* bytes;
  std::int64_t stride;
  __mmask32 mask;

  MOEKIT_VNNI_INLINE __m256i operator()(int four, int row) const {
    return _mm256_maskz_loadu_epi8(mask, bytes + (4 * four + row) * stride);
  }
};

template <typename Type>
MOEKIT_VNNI void convert(const void* values, std::int64_t row_stride, int groups, Column* columns) {
  constexpr int kBytes = 4 / Type::kPerWord;
  for (int first = 0; first < groups; first += 8 * Type::kPerWord) {
    const int bytes = std::min(32, (groups - first) * kBytes);
    __m512i words[8];
    transpose(MaskedRows{static_cast<const std::uint8_t*>(values) + first * kBytes, row_stride * kBytes,
                         ~0U >> (32 - bytes)},
              words);
    MOEKIT_UNROLL for (int word = 0; word < 8; ++word) {
      if (4 * word < bytes) Type::store(words[word], columns + first + word * Type::kPerWord);
    }
  }
}

}  // namespace

void to_columns(const void* values, DType type, std::int64_t row_stride, int groups, Column* columns) {
  const auto kernel = type == DType::e8m0       ? convert<E8M0Bytes>
                      : type == DType::fp8_e4m3 ? convert<E4M3Bytes>
                      : type == DType::bf16     ? convert<Bf16Pairs>
                      : type == DType::fp16     ? convert<Fp16Pairs>
                      : type == DType::uint8    ? convert<ZeroPoints>
                                                : convert<Floats>;
  kernel(values, row_stride, groups, columns);
}

}  // namespace moekit::cpu::integer::avx512

#endif
