#if defined(MOEKIT_CPU_CONVERT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MOEKIT_CPU_CONVERT_INL_H
#undef MOEKIT_CPU_CONVERT_INL_H
#else
#define MOEKIT_CPU_CONVERT_INL_H
#endif

#include <algorithm>
#include <array>

#include "cpu/formats/bf16-inl.h"
#include "cpu/formats/fp16-inl.h"
#include "cpu/formats/fp32-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

// Reads no further than `count` elements, and gives zeros in the lanes past them.
template <typename Type>
HWY_INLINE Floats load_up_to(const typename Type::Stored* from, int count) {
  if (count >= kLanes) return Type::load(from);
  std::array<typename Type::Stored, kLanes> padded{};
  std::copy_n(from, count, padded.data());
  return Type::load(padded.data());
}

template <typename Type>
HWY_INLINE void store_up_to(Floats values, typename Type::Stored* to, int count) {
  if (count >= kLanes) return Type::store(values, to);
  std::array<typename Type::Stored, kLanes> padded;
  Type::store(values, padded.data());
  std::copy_n(padded.data(), count, to);
}

template <typename Type>
HWY_INLINE void widen_as(const void* row, std::int64_t first, int count, float* to) {
  const auto* from = static_cast<const typename Type::Stored*>(row) + first;
  for (int index = 0; index < count; index += kLanes) {
    hn::Store(load_up_to<Type>(from + index, count - index), kFloats, to + index);
  }
}

// Converts row[first … first + count − 1], and fills the last vector with zeros.
HWY_INLINE void widen_row(const void* row, DType type, std::int64_t first, int count, float* to) {
  if (type == DType::bf16) return widen_as<Bf16>(row, first, count, to);
  if (type == DType::fp16) return widen_as<Fp16>(row, first, count, to);
  widen_as<Fp32>(row, first, count, to);
}

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
