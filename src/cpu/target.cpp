#include "cpu/target.h"

#include "cpu/highway_targets.h"

#include <hwy/targets.h>

namespace moekit::cpu {

std::vector<Target> all_targets() {
  if (HWY_ARCH_X86_64) return {Target::avx512, Target::avx2, Target::baseline};
  return {Target::baseline};
}

std::string_view name_of(Target target) {
  if (target == Target::avx512) return "avx512";
  if (target == Target::avx2) return "avx2";
  return HWY_ARCH_ARM_A64 ? "neon" : "baseline";
}

std::optional<std::string_view> why_unavailable(Target target) {
  if (target == Target::baseline) return std::nullopt;
  const bool wide = target == Target::avx512;
  const std::int64_t bit = wide ? HWY_AVX3 : HWY_AVX2;
  if ((HWY_TARGETS & bit) == 0) return "this build leaves it out";
  static const std::int64_t supported = hwy::SupportedTargets();
  if ((supported & bit) != 0) return std::nullopt;
  return wide ? "this processor lacks AVX-512 (F, VL, DQ and BW)"
              : "this processor lacks AVX2 (with FMA, F16C, BMI2 and AES)";
}

Target best_target() {
  for (const Target target : {Target::avx512, Target::avx2}) {
    if (!why_unavailable(target)) return target;
  }
  return Target::baseline;
}

}  // namespace moekit::cpu
