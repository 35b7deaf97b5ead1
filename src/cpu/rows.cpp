#include "cpu/rows.h"

#include "cpu/highway_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "cpu/activation-inl.h"
#include "cpu/convert-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

namespace {

void scale(float* sums, int count, float factor) {
  for (int index = 0; index < count; index += kLanes) {
    hn::Store(hn::Mul(hn::Load(kFloats, sums + index), splat(factor)), kFloats, sums + index);
  }
}

template <typename Type>
void add_as(float* sums, int count, float factor, const void* row) {
  const auto* from = static_cast<const typename Type::Stored*>(row);
  for (int index = 0; index < count; index += kLanes) {
    const Floats term = load_up_to<Type>(from + index, count - index);
    hn::Store(hn::MulAdd(term, splat(factor), hn::Load(kFloats, sums + index)), kFloats, sums + index);
  }
}

void add(float* sums, int count, float factor, const void* row, DType type) {
  if (type == DType::bf16) return add_as<Bf16>(sums, count, factor, row);
  if (type == DType::fp16) return add_as<Fp16>(sums, count, factor, row);
  add_as<Fp32>(sums, count, factor, row);
}

template <typename Type>
void store_as(const float* sums, int count, void* row) {
  auto* to = static_cast<typename Type::Stored*>(row);
  for (int index = 0; index < count; index += kLanes) {
    store_up_to<Type>(hn::Load(kFloats, sums + index), to + index, count - index);
  }
}

void store(const float* sums, int count, void* row, DType type) {
  if (type == DType::bf16) return store_as<Bf16>(sums, count, row);
  if (type == DType::fp16) return store_as<Fp16>(sums, count, row);
  store_as<Fp32>(sums, count, row);
}

void split_pairs(const float* pairs, int count, float* even, float* odd) {
  for (int index = 0; index < count; index += kLanes, pairs += 2 * kLanes) {
    Floats first;
    Floats second;
    hn::LoadInterleaved2(kFloats, pairs, first, second);
    hn::Store(first, kFloats, even + index);
    hn::Store(second, kFloats, odd + index);
  }
}

void activate(const Activation& activation, const float* gate, float* up, int count) {
  if (!activation.gated()) gate = up;
  for (int index = 0; index < count; index += kLanes) {
    const Floats result =
        activated(activation, hn::Load(kFloats, gate + index), hn::Load(kFloats, up + index));
    hn::Store(result, kFloats, up + index);
  }
}

constexpr RowKernels kRowKernels{scale, add, store, split_pairs, activate};

}  // namespace

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moekit::cpu {

const RowKernels& row_kernels(Target target) {
  static constexpr PerTarget<const RowKernels*> kKernels = MOEKIT_PER_TARGET(kRowKernels);
  return *kKernels[static_cast<int>(target)];
}

}  // namespace moekit::cpu
#endif
