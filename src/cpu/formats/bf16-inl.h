#if defined(MOEKIT_CPU_BF16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_BF16_INL_H
#undef MOEKIT_CPU_BF16_INL_H
#else
#define MOEKIT_CPU_BF16_INL_H
#endif

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

// The upper half of an fp32. A 32-bit lane holds two, so one shift or one mask widens a vector of them.
struct Bf16 {
  using Stored = std::uint16_t;
  static constexpr DType kType = DType::bf16;
  static constexpr bool kAlternates = true;

  static HWY_INLINE Floats load(const Stored* from) {
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::LoadU(kHalfWords, from))));
  }

  static HWY_INLINE Floats widen(const Stored* pair, int half) {
    const auto words = hn::LoadU(kWords, reinterpret_cast<const std::uint32_t*>(pair));
    return hn::BitCast(kFloats,
                       half == 0 ? hn::ShiftLeft<16>(words) : hn::And(words, hn::Set(kWords, 0xFFFF0000)));
  }

  // Rounds to nearest, ties to even. Highway 1.0's own conversion truncates.
  static HWY_INLINE void store(Floats values, Stored* to) {
    const auto bits = hn::BitCast(kWords, values);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(kWords, 0x7FFF)));
    const auto result =
        hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(values)), hn::Set(kWords, 0x7FC0), rounded);
    hn::StoreU(hn::DemoteTo(kHalfWords, hn::BitCast(kIntegers, result)), kHalfWords, to);
  }
};

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
