#include "layer/codecs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "layer/reference_codes.h"

// Against the reference's tables. tests/python/test_codecs.py compares with ml_dtypes.
namespace moekit {
namespace {

// Every bf16, which takes in all codes, ties and infinities, with the fp32 on each side of it.
std::vector<float> probes() {
  std::vector<float> values;
  for (std::uint32_t high = 0; high < 1 << 16; ++high) {
    for (const std::uint32_t bits : {(high << 16) - 1, high << 16, (high << 16) + 1}) {
      if (const auto value = std::bit_cast<float>(bits); !std::isnan(value)) values.push_back(value);
    }
  }
  return values;
}

template <typename Codec>
void expect_nearest(std::span<const double> magnitudes, int sign_bit) {
  for (const float value : probes()) {
    const double right = reference::nearest(magnitudes, value);
    const auto magnitude_code = std::ranges::find(magnitudes, std::abs(right)) - magnitudes.begin();
    const std::uint8_t code = Codec::encode(value);
    ASSERT_EQ(code, magnitude_code + (std::signbit(value) ? sign_bit : 0)) << value;
    ASSERT_EQ(std::bit_cast<std::uint64_t>(double{Codec::decode(code)}), std::bit_cast<std::uint64_t>(right))
        << value;
  }
}

TEST(Codecs, E4M3RoundsToNearestEvenAndSaturates) {
  expect_nearest<E4M3>(reference::e4m3_magnitudes(), 0x80);
  EXPECT_EQ(E4M3::encode(NAN), 0x7F);
  EXPECT_TRUE(std::isnan(E4M3::decode(0x7F)) && std::isnan(E4M3::decode(0xFF)));
}

TEST(Codecs, E2M1RoundsToNearestEvenAndSaturates) { expect_nearest<E2M1>(reference::e2m1_magnitudes(), 8); }

TEST(Codecs, E8M0RoundsUp) {
  for (int code = 0; code < 255; ++code) ASSERT_EQ(E8M0::decode(code), std::ldexp(1.0, code - 127));
  for (const float value : probes()) {
    const double exponent = std::clamp(std::ceil(std::log2(double{std::abs(value)})), -127.0, 127.0);
    ASSERT_EQ(E8M0::encode_up(value), exponent + 127) << value;
  }
  EXPECT_EQ(E8M0::encode_up(NAN), 0xFF);
  EXPECT_TRUE(std::isnan(E8M0::decode(0xFF)));
}

TEST(Codecs, IntegersRoundToNearestEvenAndSaturate) {
  for (const float value : probes()) {
    const float nearest = std::nearbyint(value);
    ASSERT_EQ(Int8::decode(Int8::encode(value)), std::clamp(nearest, -128.0F, 127.0F)) << value;
    for (const int zero_point : {0, 3, 8, 15}) {
      ASSERT_EQ(Int4::encode(value, zero_point),
                std::clamp(nearest + static_cast<float>(zero_point), 0.0F, 15.0F))
          << value;
    }
  }
}

}  // namespace
}  // namespace moekit
