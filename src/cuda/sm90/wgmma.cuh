#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/element.cuh"

// wgmma with 64 weight rows on its M side and 8 to 192 tokens on its N side.
// See sums.cuh for the sums that each thread holds; warp w has rows 16·w to 16·w + 15.
namespace moekit::cuda::sm90 {

inline constexpr int kBlockRows = 64;
inline constexpr int kStepBytes = 32;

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

// Keeps the compiler from moving the making or the use of these registers across a wait.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(std::uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <typename Element, int kCount>
__device__ void pin(Element (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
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
  X(8, "%4", "%5", "%6", "%7", "%8", "%9") \
  X(16, "%8", "%9", "%10", "%11", "%12", "%13") \
  X(32, "%16", "%17", "%18", "%19", "%20", "%21") \
  X(48, "%24", "%25", "%26", "%27", "%28", "%29") \
  X(64, "%32", "%33", "%34", "%35", "%36", "%37") \
  X(80, "%40", "%41", "%42", "%43", "%44", "%45") \
  X(96, "%48", "%49", "%50", "%51", "%52", "%53") \
  X(112, "%56", "%57", "%58", "%59", "%60", "%61") \
  X(128, "%64", "%65", "%66", "%67", "%68", "%69") \
  X(144, "%72", "%73", "%74", "%75", "%76", "%77") \
  X(160, "%80", "%81", "%82", "%83", "%84", "%85") \
  X(176, "%88", "%89", "%90", "%91", "%92", "%93") \
  X(192, "%96", "%97", "%98", "%99", "%100", "%101")

// Its first input says whether to add to the sums.
#define MOEKIT_WGMMA(width, types, add_name, operands, ...)                              \
  asm volatile("{\n\t.reg .pred add;\n\tsetp.ne.b32 add, " add_name ", 0;\n\t"           \
               "wgmma.mma_async.sync.aligned.m64n" #width types                          \
               " {" MOEKIT_NAMES_##width "}, " operands ";\n}"                           \
               : MOEKIT_SUMS_##width : "r"(int{add}), __VA_ARGS__)
#define MOEKIT_WGMMA_16(width, add_name, operands, ...)                                  \
  if constexpr (2 * kCount == (width) && std::is_same_v<T, __half>)                      \
    MOEKIT_WGMMA(width, "k16.f32.f16.f16", add_name, operands, __VA_ARGS__);             \
  else if constexpr (2 * kCount == (width))                                              \
    MOEKIT_WGMMA(width, "k16.f32.bf16.bf16", add_name, operands, __VA_ARGS__);
#define MOEKIT_FROM_SHARED(width, in0, in1, in2, in3, in4, in5)                          \
  MOEKIT_WGMMA_16(width, in0, in1 ", " in2 ", add, 1, 1, " in3 ", 0",                    \
                  "l"(weights), "l"(tokens), "n"(int{kTransposed}))
#define MOEKIT_FROM_REGISTERS(width, in0, in1, in2, in3, in4, in5)                       \
  MOEKIT_WGMMA_16(width, in0, "{" in1 ", " in2 ", " in3 ", " in4 "}, " in5 ", add, 1, 1, 0", \
                  "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(tokens))
#define MOEKIT_FP8(width, in0, in1, in2, in3, in4, in5)                                  \
  if constexpr (2 * kCount == (width))                                                   \
    MOEKIT_WGMMA(width, "k32.f32.e4m3.e4m3", in0, in1 ", " in2 ", add, 1, 1", "l"(weights), "l"(tokens));
// clang-format on

// Each starts sums = (add ? sums : 0) + weights·tokensᵀ, for kStepBytes of each token's line.
template <typename T, bool kTransposed, int kCount>
__device__ void start_product(float (&sums)[kCount], std::uint64_t weights, std::uint64_t tokens, bool add) {
  MOEKIT_FOR_EACH_WIDTH(MOEKIT_FROM_SHARED)
}

template <typename T, int kCount>
__device__ void start_product(float (&sums)[kCount], const Fragment& weights, std::uint64_t tokens,
                              bool add) {
  MOEKIT_FOR_EACH_WIDTH(MOEKIT_FROM_REGISTERS)
}

template <int kCount>
__device__ void start_fp8_product(float (&sums)[kCount], std::uint64_t weights, std::uint64_t tokens,
                                  bool add) {
  MOEKIT_FOR_EACH_WIDTH(MOEKIT_FP8)
}

}  // namespace moekit::cuda::sm90
