#include "cpu/code_tables.h"

#include <bit>

#include "layer/codecs.h"

namespace moekit::cpu {
namespace {

void set(NibbleTables& tables, int byte, int nibble, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  tables.floats[byte][nibble] = value;
  tables.bytes[byte].low[nibble] = static_cast<std::uint8_t>(bits >> 16);
  tables.bytes[byte].high[nibble] = static_cast<std::uint8_t>(bits >> 24);
}

CodeTables tabulate() {
  CodeTables tables;
  for (int byte = 0; byte < 256; ++byte) {
    tables.e4m3[byte] = E4M3::decode(byte);
    tables.e8m0[byte] = E8M0::decode(byte);
    for (int nibble = 0; nibble < 16; ++nibble) {
      set(tables.mxfp4, byte, nibble, E2M1::decode(nibble) * tables.e8m0[byte]);
      set(tables.nvfp4, byte, nibble, E2M1::decode(nibble) * tables.e4m3[byte]);
      set(tables.int4, byte, nibble, Int4::decode(nibble, byte));
    }
  }
  return tables;
}

}  // namespace

const CodeTables& code_tables() {
  static const CodeTables tables = tabulate();
  return tables;
}

}  // namespace moekit::cpu
