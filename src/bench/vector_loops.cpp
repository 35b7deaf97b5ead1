#include "bench/vector_loops.h"

#include "cpu/highway_targets.h"
#include "cpu/target.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/vector_loops.cpp"
#include <hwy/foreach_target.h>

#include "cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moekit::cpu::HWY_NAMESPACE {
namespace {

float read_floats(const float* data, std::size_t count, int streams) {
  const std::size_t length = count / streams;
  Floats even = splat(0);
  Floats odd = splat(0);
  for (std::size_t index = 0; index < length; index += 2 * kLanes) {
    for (const float* next = data + index; next < data + count; next += length) {
      even = hn::Xor(even, hn::Load(kFloats, next));
      odd = hn::Xor(odd, hn::Load(kFloats, next + kLanes));
    }
  }
  return hn::GetLane(hn::SumOfLanes(kFloats, hn::Xor(even, odd)));
}

double multiply_add(int rounds) {
  // Enough chains to hide the latency of four pipes, or of two with 16 registers.
  constexpr int kChains = kRegisters == 32 ? 16 : 12;
  volatile float opaque = 0.7F;
  const Floats factor = hn::Iota(kFloats, opaque);
  Floats sums[kChains];
#pragma GCC unroll 16
  for (Floats& sum : sums) sum = splat(opaque);
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
    for (Floats& sum : sums) accumulate(sum, factor, factor);
  }
#pragma GCC unroll 16
  for (const Floats& sum : sums) opaque = hn::GetLane(hn::SumOfLanes(kFloats, sum));
  return 2.0 * kLanes * kChains * rounds;
}

}  // namespace
}  // namespace moekit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moekit::cpu {
namespace {

constexpr PerTarget<decltype(&bench::read_floats)> kReads = MOEKIT_PER_TARGET(read_floats);
constexpr PerTarget<decltype(&bench::multiply_add)> kMultiplyAdds = MOEKIT_PER_TARGET(multiply_add);

}  // namespace
}  // namespace moekit::cpu

namespace moekit::bench {

float read_floats(const float* data, std::size_t count, int streams) {
  return cpu::kReads[static_cast<int>(cpu::best_target())](data, count, streams);
}

double multiply_add(int rounds) { return cpu::kMultiplyAdds[static_cast<int>(cpu::best_target())](rounds); }

}  // namespace moekit::bench
#endif
