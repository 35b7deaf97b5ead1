#include "cpu/highway_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/formats/bf16.cpp"
#include <hwy/foreach_target.h>

#include "cpu/multiply-inl.h"

namespace moekit::cpu::HWY_NAMESPACE {

void multiply_bf16(const Matrix& weights, const TokenRows& tokens, float* sums) {
  multiply_as<Bf16>(weights, tokens, sums);
}

}  // namespace moekit::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace moekit::cpu {

const PerTarget<MultiplyKernel> kMultiplyBf16 = MOEKIT_PER_TARGET(multiply_bf16);

}  // namespace moekit::cpu
#endif
