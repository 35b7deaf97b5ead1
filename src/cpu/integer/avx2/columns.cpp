#ifdef __x86_64__

#include <algorithm>
#include <cstring>

#include "cpu/integer/avx2/vectors.h"
#include "cpu/integer/kernels.h"
#include "layer/codecs.h"

namespace moekit::cpu::integer::avx2 {
namespace {

// Each type makes columns of a transposed word: as many as the word holds, kRows floats apart.
struct Floats {
  static constexpr int kPerWord = 1;

  static MOEKIT_AVX2_INLINE void store(__m256i word, float* to) {
    _mm256_store_ps(to, _mm256_castsi256_ps(word));
  }
};

struct Bf16Pairs {
  static constexpr int kPerWord = 2;

  static MOEKIT_AVX2_INLINE void store(__m256i word, float* to) {
    Floats::store(_mm256_slli_epi32(word, 16), to);
    Floats::store(_mm256_and_si256(word, _mm256_set1_epi32(~0xFFFF)), to + kRows);
  }
};

struct Fp16Pairs {
  static constexpr int kPerWord = 2;

  static MOEKIT_AVX2_INLINE void store(__m256i word, float* to, int apart = kRows) {
    const __m128i even_then_odd = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i halves =
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8(word, _mm256_broadcastsi128_si256(even_then_odd)), 0xD8);
    _mm256_store_ps(to, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
    _mm256_store_ps(to + apart, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)));
  }
};

struct E8M0Bytes {
  static constexpr int kPerWord = 4;

  static MOEKIT_AVX2_INLINE void store(__m256i word, float* to) {
    const __m256i placed[] = {_mm256_slli_epi32(word, 23), _mm256_slli_epi32(word, 15),
                              _mm256_slli_epi32(word, 7), _mm256_srli_epi32(word, 1)};
    MOEKIT_UNROLL for (int byte = 0; byte < kPerWord; ++byte) {
      // The byte 0 is a subnormal. The byte 255 comes out as infinity, which a product with 0 turns into NaN.
      const __m256i exponent = _mm256_and_si256(placed[byte], _mm256_set1_epi32(0x7F800000));
      const __m256 scale = _mm256_castsi256_ps(_mm256_max_epi32(exponent, _mm256_set1_epi32(0x00400000)));
      _mm256_store_ps(to + byte * kRows, _mm256_fmadd_ps(scale, _mm256_setzero_ps(), scale));
    }
  }
};

// Moved into place, a code is an fp16 that is 256 times smaller.
struct E4M3Bytes {
  static constexpr int kPerWord = 4;

  static MOEKIT_AVX2_INLINE void store(__m256i word, float* to) {
    const __m256i upper[] = {_mm256_slli_epi16(word, 8), _mm256_and_si256(word, _mm256_set1_epi16(~0xFF))};
    MOEKIT_UNROLL for (int byte = 0; byte < 2; ++byte) {
      const __m256i placed = _mm256_srai_epi16(upper[byte], 1);
      // Bit 14 is now a copy of the sign. It has to be 1 for NaN alone, the one code that carries into it.
      const __m256i carried = _mm256_add_epi16(placed, _mm256_set1_epi16(0x80));
      Fp16Pairs::store(_mm256_xor_si256(placed, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000))),
                       to + byte * kRows, 2 * kRows);
    }
  }
};

struct ZeroPoints {
  static constexpr int kPerWord = 4;

  static MOEKIT_AVX2_INLINE void store(__m256i word, float* to) {
    MOEKIT_UNROLL for (int byte = 0; byte < kPerWord; ++byte, word = _mm256_srli_epi32(word, 8)) {
      const __m256i point = _mm256_and_si256(word, _mm256_set1_epi32(0xFF));
      _mm256_store_ps(to + byte * kRows,
                      _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_set1_epi32(Int4::kMiddle), point)));
    }
  }
};

// AVX2 cannot mask a load by bytes. So a row's last load overlaps the one before, and short rows are copied.
template <typename Type>
MOEKIT_AVX2 void convert(const void* values, std::int64_t row_stride, int groups, Column* columns) {
  constexpr int kBytes = 4 / Type::kPerWord;
  constexpr int kPerLoad = 4 * Type::kPerWord;
  const auto* rows = static_cast<const std::uint8_t*>(values);
  std::array<std::uint8_t, std::size_t{kRows} * sizeof(__m128i)> padded;
  if (groups < kPerLoad) {
    padded.fill(0);
    const int runs = row_stride == groups ? 1 : kRows;
    const std::size_t bytes = std::size_t{kRows} * groups * kBytes / runs;
    for (int run = 0; run < runs; ++run) {
      std::memcpy(&padded[run * bytes], rows + run * row_stride * kBytes, bytes);
    }
    rows = padded.data();
    row_stride = groups;
  }
  const std::int64_t stride = row_stride * kBytes;
  for (int next = 0; next < groups; next += kPerLoad) {
    const int first = std::min(next, std::max(groups - kPerLoad, 0));
    for (int row = 0; row < kRows; row += kLanes) {
      Words words;
      transpose(rows + row * stride + first * kBytes, stride, words);
      MOEKIT_UNROLL for (int word = 0; word < 4; ++word) {
        Type::store(words[word], reinterpret_cast<float*>(columns + first + word * Type::kPerWord) + row);
      }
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

}  // namespace moekit::cpu::integer::avx2

#endif
