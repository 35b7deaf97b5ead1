#if defined(MOEKIT_CPU_NIBBLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_NIBBLES_INL_H
#undef MOEKIT_CPU_NIBBLES_INL_H
#else
#define MOEKIT_CPU_NIBBLES_INL_H
#endif

#include <array>
#include <cstring>

#include "cpu/code_kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

// Each target looks 4-bit codes up in its own way. `look_up` takes the first 16 of a chunk from
// tables[first] and the others from tables[second]; `look_up_scaled` takes all from tables[entry], times
// `scale`. Weights come out in whatever order is cheapest, since tokens are arranged once for many rows.
struct Nibbles {
  static constexpr int kChunkBytes = kChunk / 2;
  static constexpr float kFactor = 1;

#if HWY_TARGET == HWY_AVX3
  // A table fits in a register, and the permute ignores all but an index's low 4 bits: a shift and a
  // permute for 16 weights.
  static HWY_INLINE Floats permute(Floats table, const std::uint8_t* codes) {
    std::int64_t sixteen = 0;
    std::memcpy(&sixteen, codes, sizeof(sixteen));
    const __m512i shifts = _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
    const hn::Vec<decltype(kWords)> words{_mm512_set1_epi64(sixteen)};
    return hn::TableLookupLanes(table, hn::Indices512<float>{hn::Shr(words, {shifts}).raw});
  }

  static HWY_INLINE void look_up(const NibbleTables& tables, int first, int second, const std::uint8_t* codes,
                                 ChunkFloats& weights) {
    weights[0] = permute(hn::Load(kFloats, tables.floats[first].data()), codes);
    weights[1] = permute(hn::Load(kFloats, tables.floats[second].data()), codes + 8);
  }

  static HWY_INLINE void look_up_scaled(const NibbleTables& tables, int entry, float scale,
                                        const std::uint8_t* codes, ChunkFloats& weights) {
    const Floats table = hn::Mul(hn::Load(kFloats, tables.floats[entry].data()), splat(scale));
    weights[0] = permute(table, codes);
    weights[1] = permute(table, codes + 8);
  }

  static HWY_INLINE void arrange(float* inputs) {
    static constexpr std::array kOrder{0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
    const auto order = hn::SetTableIndices(kFloats, kOrder.data());
    for (float* lanes = inputs; lanes < inputs + kChunk; lanes += kLanes) {
      hn::Store(hn::TableLookupLanes(hn::Load(kFloats, lanes), order), kFloats, lanes);
    }
  }
#else
  static HWY_INLINE void look_up_scaled(const NibbleTables& tables, int entry, float scale,
                                        const std::uint8_t* codes, ChunkFloats& weights) {
    look_up(tables, entry, entry, codes, weights);
    scale_chunk(weights, scale);
  }

#if HWY_TARGET == HWY_AVX2 || HWY_ARCH_ARM_A64
  static constexpr hn::Repartition<std::uint8_t, FloatTag> kBytes{};
  using Bytes = hn::Vec<decltype(kBytes)>;

  // Two byte shuffles give the bytes of bf16 weights. This joins those of the lower or the upper half of
  // each 16 indices.
  static HWY_INLINE Bytes bf16_of(const NibbleTables::Bytes& table, Bytes indices, int half) {
    const Bytes low = hn::TableLookupBytes(hn::LoadDup128(kBytes, table.low.data()), indices);
    const Bytes high = hn::TableLookupBytes(hn::LoadDup128(kBytes, table.high.data()), indices);
    return half == 0 ? hn::InterleaveLower(kBytes, low, high) : hn::InterleaveUpper(kBytes, low, high);
  }
#endif

#if HWY_TARGET == HWY_AVX2
  static HWY_INLINE void look_up(const NibbleTables& tables, int first, int second, const std::uint8_t* codes,
                                 ChunkFloats& weights) {
    // The lower 128 bits take the low nibbles, and the upper ones the high nibbles.
    const auto shifted = hn::Shr(hn::BitCast(kWords, hn::LoadDup128(kBytes, codes)),
                                 {_mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)});
    const Bytes indices = hn::And(hn::BitCast(kBytes, shifted), hn::Set(kBytes, 0x0F));
    MOEKIT_UNROLL for (int half = 0; half < 2; ++half) {
      const auto pairs =
          hn::BitCast(kWords, bf16_of(tables.bytes[half == 0 ? first : second], indices, half));
      weights[2 * half] = hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs));
      weights[2 * half + 1] = hn::BitCast(kFloats, hn::And(pairs, hn::Set(kWords, 0xFFFF0000)));
    }
  }

  // Each 16 inputs become 0, 4, 8, 12, 1, 5, 9, 13 and 2, 6, 10, 14, 3, 7, 11, 15.
  static HWY_INLINE void arrange(float* inputs) {
    static constexpr std::array kOrder{0, 4, 2, 6, 1, 5, 3, 7};
    constexpr hn::Repartition<double, FloatTag> kPairs;
    const auto order = hn::SetTableIndices(kFloats, kOrder.data());
    for (float* lanes = inputs; lanes < inputs + kChunk; lanes += 2 * kLanes) {
      const auto first = hn::BitCast(kPairs, hn::TableLookupLanes(hn::Load(kFloats, lanes), order));
      const auto second = hn::BitCast(kPairs, hn::TableLookupLanes(hn::Load(kFloats, lanes + kLanes), order));
      hn::Store(hn::BitCast(kFloats, hn::InterleaveLower(kPairs, first, second)), kFloats, lanes);
      hn::Store(hn::BitCast(kFloats, hn::InterleaveUpper(kPairs, first, second)), kFloats, lanes + kLanes);
    }
  }
#elif HWY_ARCH_ARM_A64
  static HWY_INLINE void look_up(const NibbleTables& tables, int first, int second, const std::uint8_t* codes,
                                 ChunkFloats& weights) {
    constexpr hn::Repartition<std::uint16_t, FloatTag> kShorts;
    const Bytes bytes = hn::LoadU(kBytes, codes);
    const Bytes even = hn::And(bytes, hn::Set(kBytes, 0x0F));
    const Bytes odd = hn::ShiftRight<4>(bytes);
    MOEKIT_UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      const Bytes indices =
          quarter < 2 ? hn::InterleaveLower(kBytes, even, odd) : hn::InterleaveUpper(kBytes, even, odd);
      const auto eight =
          hn::BitCast(kShorts, bf16_of(tables.bytes[quarter < 2 ? first : second], indices, quarter % 2));
      weights[2 * quarter] = hn::BitCast(kFloats, hn::InterleaveLower(kShorts, hn::Zero(kShorts), eight));
      weights[2 * quarter + 1] = hn::BitCast(kFloats, hn::InterleaveUpper(kShorts, hn::Zero(kShorts), eight));
    }
  }

  static HWY_INLINE void arrange(float* /*inputs*/) {}
#else
  static HWY_INLINE void look_up(const NibbleTables& tables, int first, int second, const std::uint8_t* codes,
                                 ChunkFloats& weights) {
    std::array<float, kChunk> values;
    for (int input = 0; input < kChunk; input += 2) {
      const auto& table = tables.floats[input < kChunk / 2 ? first : second];
      values[input] = table[codes[input / 2] & 0x0F];
      values[input + 1] = table[codes[input / 2] >> 4];
    }
    for (int vector = 0; vector < kChunkVectors; ++vector) {
      weights[vector] = hn::LoadU(kFloats, values.data() + vector * kLanes);
    }
  }

  static HWY_INLINE void arrange(float* /*inputs*/) {}
#endif
#endif
};

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
