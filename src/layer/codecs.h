#pragma once

#include <bit>
#include <cstdint>

#include "layer/host_device.h"

// The scalar codes of the quantised formats, with the same bits on the host and on a GPU. Each `encode`
// rounds to nearest, ties to even, and saturates.
namespace moekit {
namespace codec_detail {

MOEKIT_HOST_DEVICE inline std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<std::uint32_t>(value);
#endif
}

MOEKIT_HOST_DEVICE inline float float_of(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

// A float of a few bits, with a sign and subnormals.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kSignBit = kExponentBits + kMantissaBits;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr std::uint32_t kRebias = (127 - kBias) << kMantissaBits;
  static constexpr float kLeastNormal = 1.0F / (1 << (kBias - 1));
  // From here up, fp32 values lie one subnormal step apart, so adding it rounds to a step.
  static constexpr float kRounder = kLeastNormal * (1 << kDroppedBits);

  MOEKIT_HOST_DEVICE static float decode(std::uint32_t code) {
    const std::uint32_t size = code & ((1 << kSignBit) - 1);
    const float magnitude = size < (1 << kMantissaBits) ? float_of(bits_of(kRounder) + size) - kRounder
                                                        : float_of((size + kRebias) << kDroppedBits);
    return float_of(bits_of(magnitude) | (code >> kSignBit) << 31);
  }

  MOEKIT_HOST_DEVICE static std::uint8_t encode(float value, float largest) {
    const float absolute = float_of(bits_of(value) & 0x7FFFFFFF);
    const float magnitude = absolute < largest ? absolute : largest;
    const std::uint32_t bits = bits_of(magnitude);
    const std::uint32_t nearly_half = (1 << (kDroppedBits - 1)) - 1;
    const std::uint32_t normal =
        ((bits + nearly_half + (bits >> kDroppedBits & 1)) >> kDroppedBits) - kRebias;
    const std::uint32_t subnormal = bits_of(magnitude + kRounder) - bits_of(kRounder);
    const std::uint32_t sign = bits_of(value) >> 31 << kSignBit;
    return static_cast<std::uint8_t>((magnitude < kLeastNormal ? subnormal : normal) | sign);
  }
};

MOEKIT_HOST_DEVICE inline int nearest_integer(float value, float lowest, float highest) {
  constexpr float kRounder = 0x1.8p23F;
  const float capped = value < highest ? value : highest;
  return static_cast<int>(bits_of((capped > lowest ? capped : lowest) + kRounder) - bits_of(kRounder));
}

inline constexpr std::uint32_t kNanBits = 0x7FC00000;

}  // namespace codec_detail

// `float8_e4m3fn`: it has no infinity, and 0x7F and 0xFF are NaN.
struct E4M3 {
  static constexpr float kLargest = 448;
  static constexpr std::uint8_t kNan = 0x7F;

  MOEKIT_HOST_DEVICE static float decode(std::uint8_t code) {
    return (code & kNan) == kNan ? codec_detail::float_of(codec_detail::kNanBits)
                                 : codec_detail::Minifloat<4, 3>::decode(code);
  }

  MOEKIT_HOST_DEVICE static std::uint8_t encode(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    std::uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    return static_cast<std::uint8_t>(pair);
#else
    return value != value ? kNan : codec_detail::Minifloat<4, 3>::encode(value, kLargest);
#endif
  }
};

// FP4: codes 0 to 7 mean 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign. A NaN saturates.
struct E2M1 {
  static constexpr float kLargest = 6;

  // Reads the low nibble.
  MOEKIT_HOST_DEVICE static float decode(std::uint8_t code) {
    return codec_detail::Minifloat<2, 1>::decode(code & 0xF);
  }
  MOEKIT_HOST_DEVICE static std::uint8_t encode(float value) {
    return codec_detail::Minifloat<2, 1>::encode(value, kLargest);
  }
};

// A scale of 2^(code − 127).
struct E8M0 {
  static constexpr std::uint8_t kNan = 0xFF;

  MOEKIT_HOST_DEVICE static float decode(std::uint8_t code) {
    if (code == kNan) return codec_detail::float_of(codec_detail::kNanBits);
    return codec_detail::float_of(code == 0 ? 0x00400000 : std::uint32_t{code} << 23);
  }

  // The least power of two that is not below |value|, within 2^−127 … 2^127.
  MOEKIT_HOST_DEVICE static std::uint8_t encode_up(float value) {
    const std::uint32_t bits = codec_detail::bits_of(value) & 0x7FFFFFFF;
    if (bits > 0x7F800000) return kNan;
    if (bits <= 0x00400000) return 0;
    const std::uint32_t exponent = (bits + 0x007FFFFF) >> 23;
    return static_cast<std::uint8_t>(exponent < kNan ? exponent : kNan - 1);
  }
};

// Two's complement.
struct Int8 {
  static constexpr float kLargest = 127;

  MOEKIT_HOST_DEVICE static float decode(std::uint8_t code) { return static_cast<std::int8_t>(code); }
  MOEKIT_HOST_DEVICE static std::uint8_t encode(float value) {
    return static_cast<std::uint8_t>(codec_detail::nearest_integer(value, -128, kLargest));
  }
};

// 0 to 15, less a zero point.
struct Int4 {
  // The zero point of symmetric weights.
  static constexpr int kMiddle = 8;
  static constexpr int kHighest = 15;

  // Reads the low nibble.
  MOEKIT_HOST_DEVICE static float decode(std::uint8_t code, int zero_point = kMiddle) {
    return static_cast<float>((code & 0xF) - zero_point);
  }
  MOEKIT_HOST_DEVICE static std::uint8_t encode(float value, int zero_point = kMiddle) {
    const auto zero = static_cast<float>(zero_point);
    return static_cast<std::uint8_t>(codec_detail::nearest_integer(value, -zero, kHighest - zero) +
                                     zero_point);
  }
};

}  // namespace moekit
