#include "cpu/highway_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/formats/eight_bit.cpp"
#include <hwy/foreach_target.h>

#include "cpu/code_kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

namespace {

struct EightBit {
  static constexpr int kChunkBytes = kChunk;

  static HWY_INLINE void arrange(float* /*inputs*/) {}
};

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_ARCH_ARM_A64
// An E4M3 code, moved into place, is an fp16 that is 256 times smaller, even if it is subnormal.
struct E4M3Codes : EightBit {
  static constexpr float kFactor = 256;

  static HWY_INLINE void decode_unscaled(const CodeTile& /*tile*/, const std::uint8_t* codes,
                                         ChunkFloats& weights) {
    constexpr hn::Repartition<std::int16_t, FloatTag> kShorts;
    constexpr hn::Half<decltype(kShorts)> kHalfShorts;
    constexpr hn::Rebind<std::int8_t, decltype(kShorts)> kCodes;
    MOEKIT_UNROLL for (int vector = 0; vector < kChunkVectors; vector += 2) {
      const auto bytes = hn::LoadU(kCodes, reinterpret_cast<const std::int8_t*>(codes) + vector * kLanes);
      const auto placed = hn::ShiftLeft<7>(hn::PromoteTo(kShorts, bytes));
      // Bit 14 is now a copy of the sign. It has to be 1 for NaN alone, the one code that carries into it.
      const auto carried = hn::Add(placed, hn::Set(kShorts, 0x80));
      const auto halves = hn::Xor(placed, hn::And(carried, hn::Set(kShorts, 0x4000)));
      weights[vector] =
          hn::PromoteTo(kFloats, hn::BitCast(Fp16::kHalves, hn::LowerHalf(kHalfShorts, halves)));
      weights[vector + 1] =
          hn::PromoteTo(kFloats, hn::BitCast(Fp16::kHalves, hn::UpperHalf(kHalfShorts, halves)));
    }
  }
};
#else
struct E4M3Codes : EightBit {
  static constexpr float kFactor = 1;

  static HWY_INLINE void decode_unscaled(const CodeTile& tile, const std::uint8_t* codes,
                                         ChunkFloats& weights) {
    std::array<float, kChunk> values;
    for (int input = 0; input < kChunk; ++input) values[input] = tile.tables->e4m3[codes[input]];
    for (int vector = 0; vector < kChunkVectors; ++vector) {
      weights[vector] = hn::LoadU(kFloats, values.data() + vector * kLanes);
    }
  }
};
#endif

struct Fp8 : E4M3Codes {
  static HWY_INLINE void decode(const CodeTile& tile, const std::uint8_t* codes, ScaleIndex scale,
                                ChunkFloats& weights) {
    decode_unscaled(tile, codes, weights);
    scale_chunk(weights, float_scale(tile, scale));
  }
};

struct Mxfp8 : E4M3Codes {
  static HWY_INLINE void decode(const CodeTile& tile, const std::uint8_t* codes, ScaleIndex scale,
                                ChunkFloats& weights) {
    decode_unscaled(tile, codes, weights);
    scale_chunk(weights, tile.tables->e8m0[scale_byte(tile, scale.first_half)]);
  }
};

struct Int8Codes : EightBit {
  static constexpr float kFactor = 1;

  static HWY_INLINE void decode(const CodeTile& tile, const std::uint8_t* codes, ScaleIndex scale,
                                ChunkFloats& weights) {
    constexpr hn::Rebind<std::int8_t, FloatTag> kCodes;
    MOEKIT_UNROLL for (int vector = 0; vector < kChunkVectors; ++vector) {
      const auto bytes = hn::LoadU(kCodes, reinterpret_cast<const std::int8_t*>(codes) + vector * kLanes);
      weights[vector] = hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, bytes));
    }
    scale_chunk(weights, float_scale(tile, scale));
  }
};

constexpr CodeKernels kFp8 = CodeKernelsFor<Fp8>::table();
constexpr CodeKernels kMxfp8 = CodeKernelsFor<Mxfp8>::table();
constexpr CodeKernels kInt8 = CodeKernelsFor<Int8Codes>::table();

}  // namespace

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moekit::cpu {

const PerTarget<const CodeKernels*> kFp8Kernels = MOEKIT_PER_TARGET(kFp8);
const PerTarget<const CodeKernels*> kMxfp8Kernels = MOEKIT_PER_TARGET(kMxfp8);
const PerTarget<const CodeKernels*> kInt8Kernels = MOEKIT_PER_TARGET(kInt8);

}  // namespace moekit::cpu
#endif
