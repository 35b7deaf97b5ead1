#include "cpu/code_kernels.h"
#include "cpu/highway_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/formats/fp32.cpp"
#include <hwy/foreach_target.h>

#include "cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {

void multiply_fp32(const Matrix& weights, const TokenRows& tokens, float* sums) {
  multiply_as<Fp32>(weights, tokens, sums);
}

void multiply_expanded(const ExpandedTile& tile) {
  run_tile<DotTile<Fp32>, Fp32>(tile.tokens,
                                {tile.weights, kDotDepth, tile.depth, tile.panel, tile.sums, {}});
}

}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moekit::cpu {

const PerTarget<MultiplyKernel> kMultiplyFp32 = MOEKIT_PER_TARGET(multiply_fp32);
const PerTarget<void (*)(const ExpandedTile&)> kMultiplyExpanded = MOEKIT_PER_TARGET(multiply_expanded);

}  // namespace moekit::cpu
#endif
