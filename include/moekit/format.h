#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "moekit/tensor.h"

namespace moekit {

// How the experts' weights are stored. See Projection for the tensors of each.
enum class Format : std::uint8_t {
  fp32,
  fp16,
  bf16,
  fp8,          // E4M3, with an fp32 scale for each block, as a rule of 128×128
  fp8_tensor,   // E4M3, with an fp32 scale for each matrix
  fp8_channel,  // E4M3, with an fp32 scale for each output
  mxfp8,        // E4M3, with an E8M0 scale for each 32 inputs
  mxfp4,        // E2M1, with an E8M0 scale for each 32 inputs
  nvfp4,        // E2M1, with an E4M3 scale for each 16 inputs and an fp32 one for each matrix
  int8,         // signed, with a float scale for each output or each group of inputs
  int4,         // 0 to 15 less a zero point, with a float scale for each output or each group of inputs
};

// What the input of each GEMM is quantised to. This changes the result, so no tactic ever chooses it.
// Values are divided by their scale in fp32, rounded to nearest even and saturated; a scale of 0 gives zeros.
enum class InputFormat : std::uint8_t {
  plain,           // left in the layer's own type
  fp8_static,      // E4M3, by InputTransform::scale
  fp8_token,       // E4M3, by max|x| / 448 over the row
  fp8_block,       // E4M3, by max|x| / 448 over each 128 values
  fp8_block_e8m0,  // the same, with the scale rounded up to a power of two
  mxfp8,           // E4M3, by max|x| / 448 over each 32 values, rounded up to a power of two
  mxfp4,           // E2M1, by max|x| / 6 over each 32 values, rounded up to a power of two
  nvfp4,           // E2M1, by E4M3(max|x| / (6·s))·s over each 16 values, where s is InputTransform::scale
};

std::string_view name_of(Format format);
std::string_view name_of(InputFormat format);
Format parse_format(std::string_view name);
InputFormat parse_input_format(std::string_view name);
std::vector<Format> all_formats();
// The input formats that go with these weights, `plain` first.
std::vector<InputFormat> input_formats_for(Format format);

constexpr bool is_quantized(Format format) { return format > Format::bf16; }
constexpr bool is_four_bit(Format format) {
  return format == Format::mxfp4 || format == Format::nvfp4 || format == Format::int4;
}

// The type of the stored weights: uint8 for 4-bit ones.
DType storage_type(Format format);
// The format of plain weights of this type.
Format format_of(DType type);

}  // namespace moekit
