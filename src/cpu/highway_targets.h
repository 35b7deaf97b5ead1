#pragma once

// Include before any Highway header. Each target multiplies the build time, so only those of Target remain.
// They all have vectors of a fixed size, which can be kept in arrays.
#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3 - 1))
#else
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#define HWY_COMPILE_ONLY_STATIC
#endif

// A PerTarget of pointers to each target's `name`: null where that target is not compiled.
#define MOEKIT_PER_TARGET(name) \
  { HWY_CHOOSE_AVX3(name), HWY_CHOOSE_AVX2(name), &HWY_STATIC_DISPATCH(name) }

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define MOEKIT_UNROLL _Pragma("GCC unroll 8")
