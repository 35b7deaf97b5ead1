#if defined(MOEKIT_CPU_FP32_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_FP32_INL_H
#undef MOEKIT_CPU_FP32_INL_H
#else
#define MOEKIT_CPU_FP32_INL_H
#endif

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

struct Fp32 {
  using Stored = float;
  static constexpr DType kType = DType::fp32;
  static constexpr bool kAlternates = false;

  static HWY_INLINE Floats load(const Stored* from) { return hn::LoadU(kFloats, from); }
  static HWY_INLINE Floats widen(const Stored* pair, int half) {
    return load(half == 0 ? pair : pair + kLanes);
  }
  static HWY_INLINE void store(Floats values, Stored* to) { hn::StoreU(values, kFloats, to); }
};

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
