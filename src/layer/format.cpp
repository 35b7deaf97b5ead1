#include "moekit/format.h"

#include <fmt/format.h>

#include <algorithm>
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
    FormatEntry{Format::fp8, "fp8", DType::fp8_e4m3},
    FormatEntry{Format::fp8_tensor, "fp8_tensor", DType::fp8_e4m3},
    FormatEntry{Format::fp8_channel, "fp8_channel", DType::fp8_e4m3},
    FormatEntry{Format::mxfp8, "mxfp8", DType::fp8_e4m3},
    FormatEntry{Format::mxfp4, "mxfp4", DType::uint8},
    FormatEntry{Format::nvfp4, "nvfp4", DType::uint8},
    FormatEntry{Format::int8, "int8", DType::int8},
    FormatEntry{Format::int4, "int4", DType::uint8},
};

// In the order of InputFormat.
constexpr std::array<std::string_view, 8> kInputNames = {
    "plain", "fp8_static", "fp8_token", "fp8_block", "fp8_block_e8m0", "mxfp8", "mxfp4", "nvfp4"};

const FormatEntry& entry_of(Format format) { return kFormats.at(static_cast<std::size_t>(format)); }

}  // namespace

std::string_view name_of(Format format) { return entry_of(format).name; }

DType storage_type(Format format) { return entry_of(format).storage; }

Format parse_format(std::string_view name) {
  for (const FormatEntry& entry : kFormats) {
    if (entry.name == name) return entry.format;
  }
  std::vector<std::string_view> known(kFormats.size());
  std::transform(kFormats.begin(), kFormats.end(), known.begin(),
                 [](const auto& entry) { return entry.name; });
  fail("unknown weight format '{}'; the formats are {}", name, fmt::join(known, ", "));
}

std::string_view name_of(InputFormat format) { return kInputNames.at(static_cast<std::size_t>(format)); }

InputFormat parse_input_format(std::string_view name) {
  const auto* found = std::find(kInputNames.begin(), kInputNames.end(), name);
  if (found == kInputNames.end()) {
    fail("unknown input format '{}'; the input formats are {}", name, fmt::join(kInputNames, ", "));
  }
  return static_cast<InputFormat>(found - kInputNames.begin());
}

std::vector<InputFormat> input_formats_for(Format format) {
  using enum InputFormat;
  if (!is_quantized(format) || format == Format::int8) return {plain};
  if (format == Format::nvfp4) return {plain, nvfp4};
  std::vector<InputFormat> formats = {plain, fp8_static, fp8_token, fp8_block, fp8_block_e8m0};
  if (format == Format::mxfp8 || format == Format::mxfp4) formats.insert(formats.end(), {mxfp8, mxfp4});
  return formats;
}

std::vector<Format> all_formats() {
  std::vector<Format> formats;
  formats.reserve(kFormats.size());
  for (const FormatEntry& entry : kFormats) formats.push_back(entry.format);
  return formats;
}

Format format_of(DType type) {
  for (const FormatEntry& entry : kFormats) {
    if (entry.storage == type && !is_quantized(entry.format)) return entry.format;
  }
  fail("weights must be fp32, fp16 or bf16, got {}", name_of(type));
}

}  // namespace moekit
