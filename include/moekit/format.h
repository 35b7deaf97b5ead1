#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "moekit/tensor.h"

namespace moekit {

// How the experts' weights are stored.
enum class Format : std::uint8_t { fp32, fp16, bf16 };

std::string_view name_of(Format format);
Format parse_format(std::string_view name);
std::vector<Format> all_formats();

// The type of the stored weights.
DType storage_type(Format format);
// The format of plain weights of this type.
Format format_of(DType type);

}  // namespace moekit
