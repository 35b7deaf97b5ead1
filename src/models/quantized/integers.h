#pragma once

#include <cstdint>
#include <vector>

#include "layer/integer.h"
#include "models/quantized/scheme.h"
#include "models/quantized/stored_matrix.h"

// What the layouts of int4 and int8 share. A code is unsigned: 8, or 128, stands for 0.
namespace moekit::models {

constexpr int bits_of(const Scheme& scheme) { return scheme.format == Format::int4 ? 4 : 8; }

// The format of integers of so many bits. Throws Unsupported for other widths, naming `method`.
Format integer_format(const JsonField& bits, std::string_view method);

// The field `index` of a run of words, whose `word(n)` holds its first field in the lowest bits.
template <typename Word>
unsigned field_of(Word word, std::int64_t index, int bits) {
  const std::int64_t bit = index * bits;
  return (word(bit >> 5) >> (bit & 31)) & ((1U << bits) - 1);
}

// The inputs sorted by their group in `g_idx`: InputTransform::order. Empty if they are in order already.
std::vector<std::int32_t> read_input_order(StoredMatrix& stored, const Scheme& scheme);

// The weights whose codes are `code(output, input)`, with their columns in the order above.
template <typename Code>
TensorView repack(StoredMatrix& stored, const Scheme& scheme, Code code) {
  const std::vector<std::int32_t> order = read_input_order(stored, scheme);
  const int inputs = stored.inputs();
  const auto in_order = [&](std::int64_t output, std::int64_t column) -> unsigned {
    if (column == inputs) return 0;
    return code(output, order.empty() ? column : order[column]);
  };
  if (scheme.format == Format::int8) {
    return stored.make<std::uint8_t>(DType::int8, stored.outputs(), inputs, [&](auto output, auto column) {
      return in_order(output, column) ^ 128;
    });
  }
  return stored.make<std::uint8_t>(DType::uint8, stored.outputs(), ceil_div(inputs, 2),
                                   [&](auto output, auto pair) {
                                     return in_order(output, 2 * pair) | in_order(output, 2 * pair + 1) << 4;
                                   });
}

// `zero_points` are codes that were read from `tensor`. If the scheme has none, they must all stand for 0,
// and nothing is returned.
TensorView needed_zero_points(const StoredTensor& tensor, const TensorView& zero_points,
                              const Scheme& scheme);

// Float scales stored [outputs, groups], or a single one.
TensorView read_group_scales(StoredMatrix& stored, const Scheme& scheme);
// Float scales stored [groups, outputs].
TensorView read_turned_scales(StoredMatrix& stored, const Scheme& scheme);

// Signed values of 4 or 8 bits, one to a byte.
Matrix read_signed_bytes(StoredMatrix& stored, const Scheme& scheme);

// compressed-tensors' `weight_zero_point`, packed or not.
TensorView read_weight_zero_points(StoredMatrix& stored, const Scheme& scheme);

}  // namespace moekit::models
