#pragma once

#include <cstdint>
#include <cstring>

#include "moekit/tensor.h"

namespace moekit::cpu {

// Calls `action` with a value of the unsigned type that is as wide as `type`: 1, 2 or 4 bytes.
template <typename Action>
void with_bits_of(DType type, const Action& action) {
  if (size_of(type) == 1) return action(std::uint8_t{});
  if (size_of(type) == 2) return action(std::uint16_t{});
  action(std::uint32_t{});
}

// Copies `count` elements that lie `step` apart, so that they are adjacent.
inline void gather(const void* from, DType type, std::int64_t step, int count, void* to) {
  with_bits_of(type, [=]<typename Bits>(Bits) {
    if (step == 1) {
      std::memcpy(to, from, count * sizeof(Bits));
      return;
    }
    for (int index = 0; index < count; ++index) {
      std::memcpy(static_cast<Bits*>(to) + index, static_cast<const Bits*>(from) + index * step,
                  sizeof(Bits));
    }
  });
}

}  // namespace moekit::cpu
