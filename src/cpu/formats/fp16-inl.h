#if defined(MOEKIT_CPU_FP16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_FP16_INL_H
#undef MOEKIT_CPU_FP16_INL_H
#else
#define MOEKIT_CPU_FP16_INL_H
#endif

#include <array>

#include "cpu/vector-inl.h"
#include "layer/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

struct Fp16 {
  using Stored = std::uint16_t;
  static constexpr DType kType = DType::fp16;
  static constexpr bool kAlternates = false;

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_ARCH_ARM_A64
  static constexpr hn::Rebind<hwy::float16_t, FloatTag> kHalves{};

  static HWY_INLINE Floats load(const Stored* from) {
    return hn::PromoteTo(kFloats, hn::LoadU(kHalves, reinterpret_cast<const hwy::float16_t*>(from)));
  }

  static HWY_INLINE void store(Floats values, Stored* to) {
    hn::StoreU(hn::DemoteTo(kHalves, values), kHalves, reinterpret_cast<hwy::float16_t*>(to));
  }
#else
  // Without an instruction for it, Highway 1.0 truncates, and turns infinity and NaN into finite numbers.
  static HWY_INLINE Floats load(const Stored* from) {
    const auto bits = hn::PromoteTo(kIntegers, hn::LoadU(kHalfWords, from));
    const auto magnitude = hn::And(bits, hn::Set(kIntegers, 0x7FFF));
    const auto rebias =
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(kIntegers, 0x7C00)), hn::Set(kIntegers, (127 - 15) << 23),
                       hn::Set(kIntegers, (255 - 31) << 23));
    const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
    const auto subnormal =
        hn::BitCast(kIntegers, hn::Mul(hn::ConvertTo(kFloats, magnitude), splat(0x1p-24F)));
    const auto value = hn::IfThenElse(hn::Lt(magnitude, hn::Set(kIntegers, 0x0400)), subnormal, normal);
    return hn::BitCast(kFloats, hn::Or(value, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
  }

  static HWY_INLINE void store(Floats values, Stored* to) {
    std::array<float, kLanes> lanes;
    hn::StoreU(values, kFloats, lanes.data());
    for (int lane = 0; lane < kLanes; ++lane) store_float(to, kType, lane, lanes[lane]);
  }
#endif

  static HWY_INLINE Floats widen(const Stored* pair, int half) {
    return load(half == 0 ? pair : pair + kLanes);
  }
};

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
