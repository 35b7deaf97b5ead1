#include "moekit/format.h"

#include <fmt/format.h>

#include <array>

#include "layer/fail.h"

namespace moekit {
namespace {

struct FormatEntry {
  Format format;
  std::string_view name;
  DType storage;
};

constexpr std::array kFormats = {
    FormatEntry{Format::fp32, "fp32", DType::fp32},
    FormatEntry{Format::fp16, "fp16", DType::fp16},
    FormatEntry{Format::bf16, "bf16", DType::bf16},
};

const FormatEntry& entry_of(Format format) { return kFormats.at(static_cast<std::size_t>(format)); }

}  // namespace

std::string_view name_of(Format format) { return entry_of(format).name; }

DType storage_type(Format format) { return entry_of(format).storage; }

Format parse_format(std::string_view name) {
  std::vector<std::string_view> known;
  for (const FormatEntry& entry : kFormats) {
    if (entry.name == name) return entry.format;
    known.push_back(entry.name);
  }
  fail("unknown weight format '{}'; the formats are {}", name, fmt::join(known, ", "));
}

std::vector<Format> all_formats() {
  std::vector<Format> formats;
  formats.reserve(kFormats.size());
  for (const FormatEntry& entry : kFormats) formats.push_back(entry.format);
  return formats;
}

Format format_of(DType type) {
  for (const FormatEntry& entry : kFormats) {
    if (entry.storage == type) return entry.format;
  }
  fail("weights must be fp32, fp16 or bf16, got {}", name_of(type));
}

}  // namespace moekit
