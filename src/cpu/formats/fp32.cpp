#include "cpu/highway_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/formats/fp32.cpp"
#include <hwy/foreach_target.h>

#include "cpu/multiply-inl.h"

namespace moekit::cpu::HWY_NAMESPACE {

void multiply_fp32(const Matrix& weights, const TokenRows& tokens, float* sums) {
  multiply_as<Fp32>(weights, tokens, sums);
}

}  // namespace moekit::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace moekit::cpu {

const PerTarget<MultiplyKernel> kMultiplyFp32 = MOEKIT_PER_TARGET(multiply_fp32);

}  // namespace moekit::cpu
#endif
