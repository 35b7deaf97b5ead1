#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/element.cuh"

// wgmma with 64 weight rows on its M side and 8 to 192 tokens on its N side.
//
// For each 8 tokens a thread holds four sums: rows r and r + 8, where r = 16·warp + lane/4, of tokens
// 2·(lane % 4) and the next, in the order (r, t), (r, t + 1), (r + 8, t), (r + 8, t + 1).
namespace moekit::cuda::sm90 {

inline constexpr int kBlockRows = 64;

// Describes a swizzled tile whose groups of eight lines follow each other.
class TileDescriptor {
 public:
  __device__ explicit TileDescriptor(std::uint32_t address)
      : low_((address >> 4 & 0x3FFF) | kGroupStride << 16) {}

  [[nodiscard]] __device__ std::uint64_t at(int byte_offset) const {
    constexpr std::uint64_t kHigh = kGroupStride | std::uint64_t{1} << 30;  // 128-byte swizzle
    return kHigh << 32 | (low_ + (byte_offset >> 4));
  }

 private:
  static constexpr std::uint32_t kGroupStride = 8 * kLineBytes >> 4;
  std::uint32_t low_;
};

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPendingGroups>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wait.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// An asm statement must spell out its operands. The sums come first, then the inputs, whose numbers
// therefore depend on the width.
// clang-format off
#define MOEKIT_SUMS_AT(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define MOEKIT_SUMS_8 MOEKIT_SUMS_AT(0)
#define MOEKIT_SUMS_16 MOEKIT_SUMS_8, MOEKIT_SUMS_AT(4)
#define MOEKIT_SUMS_32 MOEKIT_SUMS_16, MOEKIT_SUMS_AT(8), MOEKIT_SUMS_AT(12)
#define MOEKIT_SUMS_48 MOEKIT_SUMS_32, MOEKIT_SUMS_AT(16), MOEKIT_SUMS_AT(20)
#define MOEKIT_SUMS_64 MOEKIT_SUMS_48, MOEKIT_SUMS_AT(24), MOEKIT_SUMS_AT(28)
#define MOEKIT_SUMS_80 MOEKIT_SUMS_64, MOEKIT_SUMS_AT(32), MOEKIT_SUMS_AT(36)
#define MOEKIT_SUMS_96 MOEKIT_SUMS_80, MOEKIT_SUMS_AT(40), MOEKIT_SUMS_AT(44)
#define MOEKIT_SUMS_112 MOEKIT_SUMS_96, MOEKIT_SUMS_AT(48), MOEKIT_SUMS_AT(52)
#define MOEKIT_SUMS_128 MOEKIT_SUMS_112, MOEKIT_SUMS_AT(56), MOEKIT_SUMS_AT(60)
#define MOEKIT_SUMS_144 MOEKIT_SUMS_128, MOEKIT_SUMS_AT(64), MOEKIT_SUMS_AT(68)
#define MOEKIT_SUMS_160 MOEKIT_SUMS_144, MOEKIT_SUMS_AT(72), MOEKIT_SUMS_AT(76)
#define MOEKIT_SUMS_176 MOEKIT_SUMS_160, MOEKIT_SUMS_AT(80), MOEKIT_SUMS_AT(84)
#define MOEKIT_SUMS_192 MOEKIT_SUMS_176, MOEKIT_SUMS_AT(88), MOEKIT_SUMS_AT(92)
#define MOEKIT_NAMES_8 "%0, %1, %2, %3"
#define MOEKIT_NAMES_16 MOEKIT_NAMES_8 ", %4, %5, %6, %7"
#define MOEKIT_NAMES_32 MOEKIT_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MOEKIT_NAMES_48 MOEKIT_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MOEKIT_NAMES_64 MOEKIT_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MOEKIT_NAMES_80 MOEKIT_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MOEKIT_NAMES_96 MOEKIT_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MOEKIT_NAMES_112 MOEKIT_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MOEKIT_NAMES_128 MOEKIT_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MOEKIT_NAMES_144 MOEKIT_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define MOEKIT_NAMES_160 MOEKIT_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define MOEKIT_NAMES_176 MOEKIT_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define MOEKIT_NAMES_192 MOEKIT_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define MOEKIT_FOR_EACH_WIDTH(X) \
  X(8, "%4", "%5", "%6", "%7") \
  X(16, "%8", "%9", "%10", "%11") \
  X(32, "%16", "%17", "%18", "%19") \
  X(48, "%24", "%25", "%26", "%27") \
  X(64, "%32", "%33", "%34", "%35") \
  X(80, "%40", "%41", "%42", "%43") \
  X(96, "%48", "%49", "%50", "%51") \
  X(112, "%56", "%57", "%58", "%59") \
  X(128, "%64", "%65", "%66", "%67") \
  X(144, "%72", "%73", "%74", "%75") \
  X(160, "%80", "%81", "%82", "%83") \
  X(176, "%88", "%89", "%90", "%91") \
  X(192, "%96", "%97", "%98", "%99")

#define MOEKIT_WGMMA(width, type, in0, in1, in2, in3)                                          \
  asm volatile("{\n\t.reg .pred add;\n\tsetp.ne.b32 add, " in2 ", 0;\n\t"                      \
               "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type             \
               " {" MOEKIT_NAMES_##width "}, " in0 ", " in1 ", add, 1, 1, " in3 ", 0;\n}"      \
               : MOEKIT_SUMS_##width                                                           \
               : "l"(weights), "l"(tokens), "r"(int{add}), "n"(int{kTransposed}))
#define MOEKIT_WGMMA_OF_WIDTH(width, a, b, c, d)                                                  \
  if constexpr (kTokens == (width) && kHalf) MOEKIT_WGMMA(width, "f16", a, b, c, d);          \
  if constexpr (kTokens == (width) && !kHalf) MOEKIT_WGMMA(width, "bf16", a, b, c, d);
// clang-format on

// Starts sums = (add ? sums : 0) + weights[64, 16]·tokens[kTokens, 16]ᵀ, with both in shared memory.
template <typename T, bool kTransposed, int kCount>
__device__ void start_product(float (&sums)[kCount], std::uint64_t weights, std::uint64_t tokens, bool add) {
  constexpr int kTokens = 2 * kCount;
  static_assert(kTokens <= 192 && (kTokens == 8 || kTokens % 16 == 0));
  constexpr bool kHalf = std::is_same_v<T, __half>;
  MOEKIT_FOR_EACH_WIDTH(MOEKIT_WGMMA_OF_WIDTH)
}

}  // namespace moekit::cuda::sm90
