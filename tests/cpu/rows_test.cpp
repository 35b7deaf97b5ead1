#include "cpu/rows.h"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "cpu/targets_here.h"
#include "layer/scalar.h"
#include "moekit/reference.h"
#include "support/layer_case.h"

namespace moekit::test {
namespace {

constexpr int kCount = 256;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct alignas(64) Row : std::array<float, kCount> {};
using Codes = std::array<std::uint16_t, kCount>;

bool same(float first, float second) { return first == second || (std::isnan(first) && std::isnan(second)); }

// Calls `check` with all 65536 codes, a row at a time.
template <typename Check>
void for_all_codes(const Check& check) {
  for (const cpu::Target target : targets_here()) {
    for (const DType type : {DType::fp16, DType::bf16}) {
      SCOPED_TRACE(testing::Message() << name_of(target) << ", " << name_of(type));
      for (int first = 0; first < 1 << 16 && !testing::Test::HasFailure(); first += kCount) {
        Codes codes;
        for (int index = 0; index < kCount; ++index) codes[index] = static_cast<std::uint16_t>(first + index);
        check(cpu::row_kernels(target), type, codes);
      }
    }
  }
}

TEST(CpuRows, WidenEvery16BitCodeExactly) {
  for_all_codes([](const cpu::RowKernels& kernels, DType type, const Codes& codes) {
    Row sums{};
    kernels.add(sums.data(), kCount, 1, codes.data(), type);
    for (int index = 0; index < kCount; ++index) {
      ASSERT_TRUE(same(sums[index], load_float(codes.data(), type, index))) << "code " << codes[index];
    }
  });
}

TEST(CpuRows, RoundEveryTieToEvenAndItsNeighboursToNearest) {
  for_all_codes([](const cpu::RowKernels& kernels, DType type, const Codes& codes) {
    const std::uint32_t half_step = type == DType::bf16 ? 0x8000 : 0x1000;
    for (const std::uint32_t offset : {0U, half_step - 1, half_step, half_step + 1}) {
      Row sums;
      Codes expected;
      for (int index = 0; index < kCount; ++index) {
        sums[index] = std::bit_cast<float>(
            std::bit_cast<std::uint32_t>(load_float(codes.data(), type, index)) + offset);
        store_float(expected.data(), type, index, sums[index]);
      }
      Codes stored;
      kernels.store(sums.data(), kCount, stored.data(), type);
      for (int index = 0; index < kCount; ++index) {
        ASSERT_TRUE(same(load_float(stored.data(), type, index), load_float(expected.data(), type, index)))
            << "code " << codes[index] << " + " << offset;
      }
    }
  });
}

TEST(CpuRows, ActivationsKeepTheirRelativeAccuracyInTheTails) {
  // A function like e^v turns a relative error d in v into v·d, and |v| stays under 64 here, with up to four
  // roundings in it.
  const double limit = 64 * 4 * 0x1p-24;
  Row gates;
  Row ups;
  for (int index = 0; index < kCount; ++index) {
    gates[index] = -8 + static_cast<float>(index) * 0.11F;
    ups[index] = 20 - static_cast<float>(index) * 0.11F;
  }
  for (const cpu::Target target : targets_here()) {
    for (const Activation& activation : all_activations()) {
      Row results = ups;
      cpu::row_kernels(target).activate(activation, gates.data(), results.data(), kCount);
      for (int index = 0; index < kCount; ++index) {
        const double expected = reference::activate(activation, gates[index], ups[index]);
        // The reference itself cancels in 1 + erf and 1 + tanh.
        ASSERT_NEAR(results[index], expected, limit * std::abs(expected) + 1e-13)
            << name_of(target) << ", " << activation.name() << " of " << gates[index] << ", " << ups[index];
      }
    }
  }
}

TEST(CpuRows, NoClampHidesANan) {
  for (const cpu::Target target : targets_here()) {
    for (const Activation& activation : all_activations()) {
      const Row gates{{1, kNan}};
      Row ups{{kNan, 1}};
      cpu::row_kernels(target).activate(activation, gates.data(), ups.data(), 2);
      EXPECT_TRUE(std::isnan(ups[0])) << name_of(target) << ", " << activation.name();
      EXPECT_EQ(std::isnan(ups[1]), activation.gated()) << name_of(target) << ", " << activation.name();
    }
  }
}

}  // namespace
}  // namespace moekit::test
