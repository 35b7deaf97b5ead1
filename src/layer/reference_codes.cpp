#include "layer/reference_codes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "layer/scalar.h"

namespace moekit::reference {
namespace {

// What each byte, or each nibble, stands for.
using CodeTable = std::array<double, 256>;

template <typename ValueOf>
CodeTable tabulate(const ValueOf& value_of) {
  CodeTable table{};
  for (int code = 0; code < std::ssize(table); ++code) table[code] = value_of(code);
  return table;
}

const CodeTable kE4M3 = tabulate([](int code) -> double {
  const int exponent = code / 8 % 16;
  const int mantissa = code % 8;
  if (exponent == 15 && mantissa == 7) return NAN;
  const double magnitude =
      exponent == 0 ? std::ldexp(mantissa / 8.0, -6) : std::ldexp(1 + mantissa / 8.0, exponent - 7);
  return code < 128 ? magnitude : -magnitude;
});
const CodeTable kE8M0 = tabulate([](int code) { return code == 255 ? NAN : std::ldexp(1.0, code - 127); });
const CodeTable kSigned = tabulate([](int code) { return code < 128 ? code : code - 256; });
const CodeTable kUnsigned = tabulate([](int code) { return code; });
constexpr CodeTable kE2M1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

const CodeTable& weight_codes(Format format) {
  if (format == Format::int4) return kUnsigned;
  if (format == Format::int8) return kSigned;
  return is_four_bit(format) ? kE2M1 : kE4M3;
}

double block_entry(const TensorView& tensor, std::int64_t row, std::int64_t column) {
  const std::int64_t index = row * tensor.strides[1] + column * tensor.strides[2];
  if (is_float(tensor.dtype)) return load_float(tensor.data, tensor.dtype, index);
  const std::uint8_t code = static_cast<const std::uint8_t*>(tensor.data)[index];
  if (tensor.dtype == DType::uint8) return code;
  return tensor.dtype == DType::e8m0 ? kE8M0[code] : kE4M3[code];
}

}  // namespace

std::span<const double> e4m3_magnitudes() { return std::span(kE4M3).first(127); }

std::span<const double> e2m1_magnitudes() { return std::span(kE2M1).first(8); }

double nearest(std::span<const double> magnitudes, double value) {
  if (std::isnan(value)) return value;
  const double size = std::abs(value);
  auto code = std::lower_bound(magnitudes.begin() + 1, magnitudes.end() - 1, size) - magnitudes.begin();
  const double middle = (magnitudes[code - 1] + magnitudes[code]) / 2;
  if (size < middle || (size == middle && code % 2 == 1)) --code;
  return std::copysign(magnitudes[code], value);
}

void decode_row(Format format, const Projection& projection, std::int64_t row, std::span<double> values) {
  const CodeTable& table = weight_codes(format);
  const ScaleGrid& grid = projection.grid;
  const auto* bytes =
      static_cast<const std::uint8_t*>(projection.weight.data) + row * projection.weight.strides[1];
  const std::int64_t stride = projection.weight.strides[2];
  const bool nibbles = is_four_bit(format);
  const double global =
      format == Format::nvfp4 ? load_float(projection.global_scales.data, DType::fp32, 0) : 1;
  const std::int64_t block_row = (row + grid.row_offset) / grid.rows;
  for (std::int64_t block = 0, column = 0; column < std::ssize(values); ++block) {
    const double scale = block_entry(projection.scales, block_row, block) * global;
    double zero_point = format == Format::int4 ? 8 : 0;
    if (projection.zero_points.given()) zero_point = block_entry(projection.zero_points, block_row, block);
    const std::int64_t end = std::min((block + 1) * grid.columns - grid.column_offset, std::ssize(values));
    for (; column < end; ++column) {
      const int code = nibbles ? bytes[column / 2 * stride] >> (column % 2 * 4) & 15 : bytes[column * stride];
      values[column] = (table[code] - zero_point) * scale;
    }
  }
}

}  // namespace moekit::reference
