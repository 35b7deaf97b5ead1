#include "cpu/input_kernels.h"

#include "cpu/highway_targets.h"
#include "layer/input_scale.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/input_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

namespace {

void widen(const void* row, DType type, std::int64_t first, int count, float* to) {
  widen_row(row, type, first, count, to);
}

template <typename Type>
void multiply_and_round_to(float* values, int count, const float* factors) {
  for (int index = 0; index < count; index += kLanes) {
    std::array<typename Type::Stored, kLanes> rounded;
    Type::store(hn::Mul(hn::Load(kFloats, values + index), hn::Load(kFloats, factors + index)),
                rounded.data());
    hn::Store(Type::load(rounded.data()), kFloats, values + index);
  }
}

void multiply_and_round(float* values, int count, const float* factors, DType type) {
  if (type == DType::bf16) return multiply_and_round_to<Bf16>(values, count, factors);
  if (type == DType::fp16) return multiply_and_round_to<Fp16>(values, count, factors);
  multiply_and_round_to<Fp32>(values, count, factors);
}

float largest_magnitude(const float* values, int count) {
  Floats largest = hn::Zero(kFloats);
  for (int index = 0; index < count; index += kLanes) {
    largest = hn::Max(hn::Abs(hn::Load(kFloats, values + index)), largest);
  }
  return hn::GetLane(hn::MaxOfLanes(kFloats, largest));
}

void quantize(float* values, int count, InputFormat format, float scale) {
  if (scale == 0) {
    std::fill_n(values, count, 0.0F);
    return;
  }
  const bool four_bit = is_four_bit(format);
  const Floats largest = splat(four_bit ? E2M1::kLargest : E4M3::kLargest);
  const Floats least_normal = splat(four_bit ? 1 : 0x1p-6F);
  const Floats dropped_bits = splat(four_bit ? 0x1p22F : 0x1p20F);
  const Floats exponent_bits = hn::BitCast(kFloats, hn::Set(kWords, 0x7F800000));
  for (int index = 0; index < count; index += kLanes) {
    const Floats quotient = hn::Div(hn::Load(kFloats, values + index), splat(scale));
    // Unlike Min, this keeps a NaN on every target.
    const Floats magnitude = hn::IfThenElse(hn::Gt(hn::Abs(quotient), largest), largest, hn::Abs(quotient));
    // From here up, fp32 values lie one step of the format apart.
    const Floats rounder = hn::Mul(hn::Max(hn::And(magnitude, exponent_bits), least_normal), dropped_bits);
    const Floats rounded = hn::CopySignToAbs(hn::Sub(hn::Add(magnitude, rounder), rounder), quotient);
    hn::Store(hn::Mul(rounded, splat(scale)), kFloats, values + index);
  }
}

constexpr InputKernels kInputKernels{widen, multiply_and_round, largest_magnitude, quantize};

}  // namespace

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moekit::cpu {

const InputKernels& input_kernels(Target target) {
  static constexpr PerTarget<const InputKernels*> kKernels = MOEKIT_PER_TARGET(kInputKernels);
  return *kKernels[static_cast<int>(target)];
}

}  // namespace moekit::cpu
#endif
