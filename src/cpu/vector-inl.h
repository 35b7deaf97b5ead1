#if defined(MOEKIT_CPU_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_VECTOR_INL_H
#undef MOEKIT_CPU_VECTOR_INL_H
#else
#define MOEKIT_CPU_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <concepts>
#include <cstdint>

#include "moekit/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr hn::RebindToUnsigned<FloatTag> kWords;
inline constexpr hn::RebindToSigned<FloatTag> kIntegers;
inline constexpr hn::Rebind<std::uint16_t, FloatTag> kHalfWords;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kFloats));
inline constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;

// How stored weights become fp32. `widen(pair, half)` gives half 0 or 1 of the 2·kLanes weights at `pair`:
// the even or the odd ones if kAlternates, else the first or the last ones.
template <typename Format>
concept WeightFormat = requires(const typename Format::Stored* pair) {
  { Format::kType } -> std::convertible_to<DType>;
  { Format::kAlternates } -> std::convertible_to<bool>;
  { Format::widen(pair, 0) } -> std::same_as<Floats>;
};

// sum += weights·inputs. Given a choice among x86's forms of it, GCC reloads the shared operand for each
// multiply, and moves sums between registers until some spill.
HWY_INLINE void accumulate(Floats& sum, Floats weights, Floats inputs) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(inputs.raw));
#else
  sum = hn::MulAdd(weights, inputs, sum);
#endif
}

// The same, for inputs that there is no register for.
HWY_INLINE void accumulate(Floats& sum, Floats weights, const float* inputs) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0"
               : "+v"(sum.raw)
               : "v"(weights.raw), "m"(*reinterpret_cast<const float(*)[kLanes]>(inputs)));
#else
  accumulate(sum, weights, hn::Load(kFloats, inputs));
#endif
}

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
