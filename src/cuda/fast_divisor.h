#pragma once

#include <bit>
#include <cstdint>

#include "layer/integer.h"

namespace moekit::cuda {

// Divides numbers under 2^31 by a multiplication.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(unsigned divisor)
      : divisor_(divisor),
        shift_(31 + std::bit_width(divisor - 1)),
        factor_(static_cast<unsigned>(ceil_div(std::uint64_t{1} << shift_, divisor))) {}

  [[nodiscard]] MOEKIT_HOST_DEVICE int value() const { return static_cast<int>(divisor_); }
  friend MOEKIT_HOST_DEVICE int operator/(unsigned dividend, const FastDivisor& divisor) {
    return static_cast<int>(std::uint64_t{dividend} * divisor.factor_ >> divisor.shift_);
  }

 private:
  unsigned divisor_ = 1;
  unsigned shift_ = 31;
  unsigned factor_ = 1U << 31;
};

}  // namespace moekit::cuda
