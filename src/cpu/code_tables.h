#pragma once

#include <array>
#include <cstdint>

namespace moekit::cpu {

// What the 16 nibbles stand for, at each value of a scale's or a zero point's byte.
struct NibbleTables {
  // The same values as bf16, which holds them all exactly, for lookups by byte.
  struct Bytes {
    std::array<std::uint8_t, 16> low;
    std::array<std::uint8_t, 16> high;
  };

  alignas(64) std::array<std::array<float, 16>, 256> floats;
  std::array<Bytes, 256> bytes;
};

struct CodeTables {
  NibbleTables mxfp4;
  // Without the global scale.
  NibbleTables nvfp4;
  // By zero point, without the scale.
  NibbleTables int4;
  std::array<float, 256> e4m3;
  std::array<float, 256> e8m0;
};

const CodeTables& code_tables();

}  // namespace moekit::cpu
