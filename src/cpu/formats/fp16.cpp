#include "cpu/highway_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/formats/fp16.cpp"
#include <hwy/foreach_target.h>

#include "cpu/multiply-inl.h"

namespace moekit::cpu::HWY_NAMESPACE {

void multiply_fp16(const Matrix& weights, const TokenRows& tokens, float* sums) {
  multiply_as<Fp16>(weights, tokens, sums);
}

}  // namespace moekit::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace moekit::cpu {

const PerTarget<MultiplyKernel> kMultiplyFp16 = MOEKIT_PER_TARGET(multiply_fp16);

}  // namespace moekit::cpu
#endif
