#include "cpu/exact_quantized_product.h"

#include <fmt/core.h>

#include <limits>
#include <list>
#include <memory>
#include <numeric>

#include "cpu/fenced_bytes.h"
#include "cpu/integer/product.h"
#include "cpu/quantized_product.h"
#include "cpu/targets_here.h"
#include "layer/codecs.h"
#include "layer/noise.h"
#include "layer/projection.h"
#include "layer/reference_codes.h"
#include "layer/scalar.h"

namespace moekit::test {
namespace {

class FencedTensors {
 public:
  // [1, rows, columns], of values that `value_of` makes from random bits.
  template <typename ValueOf>
  TensorView draw(DType type, std::int64_t rows, std::int64_t columns, bool transposed,
                  const ValueOf& value_of) {
    MutableTensorView view(nullptr, type, {1, rows, columns});
    if (transposed) view.strides = {0, 1, rows};
    view.data = memory_.emplace_back(view).data();
    for (std::int64_t index = 0; index < view.elements(); ++index) {
      const auto value =
          static_cast<float>(value_of(static_cast<int>(noise::bits(memory_.size(), index) % 256)));
      if (is_float(type)) {
        store_float(view.data, type, index, value);
      } else {
        static_cast<std::uint8_t*>(view.data)[index] = byte_of(type, value);
      }
    }
    return view;
  }

 private:
  static std::uint8_t byte_of(DType type, float value) {
    if (type == DType::fp8_e4m3) return E4M3::encode(value);
    return type == DType::e8m0 ? E8M0::encode_up(value) : static_cast<std::uint8_t>(static_cast<int>(value));
  }

  std::list<FencedBytes> memory_;
};

int small_integer(int bits) { return bits % 16 - 8; }

Projection draw_projection(const QuantizedCase& setup, FencedTensors& tensors) {
  const Format format = setup.format;
  Projection projection{.grid = setup.grid.value_or(usual_grid(format))};
  projection.weight = tensors.draw(
      storage_type(format), setup.outputs, stored_columns(format, setup.inputs), setup.transposed_codes,
      [=](int bits) { return is_four_bit(format) ? bits : small_integer(bits); });
  const int rows = ceil_div(setup.outputs + projection.grid.row_offset, projection.grid.rows);
  const int groups = ceil_div(setup.inputs + projection.grid.column_offset, projection.grid.columns);
  projection.scales = tensors.draw(usual_scale_type(format), rows, groups, setup.transposed_scales,
                                   [](int bits) { return 1 << bits % 4; });
  if (format == Format::int4) {
    projection.zero_points =
        tensors.draw(DType::uint8, rows, groups, setup.transposed_scales, [](int bits) { return bits % 17; });
  }
  if (format == Format::nvfp4) {
    projection.global_scales = tensors.draw(DType::fp32, 1, 1, false, [](int /*bits*/) { return 0.25; });
  }
  return projection;
}

}  // namespace

std::vector<Format> quantized_formats() {
  std::vector<Format> formats = all_formats();
  std::erase_if(formats, [](Format format) { return !is_quantized(format); });
  return formats;
}

std::vector<cpu::Target> integer_targets_here() { return targets_here(cpu::integer::why_unavailable); }

std::string fault_in_quantized_product(const QuantizedCase& setup) {
  FencedTensors tensors;
  const Projection projection = draw_projection(setup, tensors);
  const TensorView x = tensors.draw(setup.integer ? DType::bf16 : DType::fp32, setup.tokens, setup.inputs,
                                    false, [&](int bits) { return small_integer(bits) * setup.input_unit; });
  cpu::TokenRows tokens{.dtype = x.dtype, .count = setup.tokens};
  for (int token = 0; token < setup.tokens; ++token) tokens.rows[token] = cpu::address(x, 0, token);

  // A task seldom starts at the first output.
  const int first = setup.integer ? setup.outputs % cpu::integer::kRows : setup.outputs / 8;
  std::vector<float> inputs(x.elements());
  for (std::int64_t index = 0; index < x.elements(); ++index)
    inputs[index] = load_float(x.data, x.dtype, index);
  std::vector<double> expected;
  std::vector<double> row(setup.inputs);
  for (int output = first; output < setup.outputs; ++output) {
    reference::decode_row(setup.format, projection, output, row);
    for (int token = 0; token < setup.tokens; ++token) {
      expected.push_back(
          std::inner_product(row.begin(), row.end(), inputs.begin() + token * std::ssize(row), 0.0));
    }
  }

  const auto sums = std::make_unique<cpu::Sums>();
  for (const cpu::Target target : setup.integer ? integer_targets_here() : targets_here()) {
    sums->values.fill(std::numeric_limits<float>::quiet_NaN());
    const cpu::QuantizedMatrix matrix{setup.format,          projection,  0, first,
                                      setup.outputs - first, setup.inputs};
    if (!setup.integer) {
      multiply(target, matrix, tokens, sums->row(0));
    } else if constexpr (cpu::integer::kIsBuilt) {
      std::make_unique<cpu::integer::Multiplier>(target)->multiply(matrix, tokens, sums->row(0));
    }
    for (int index = 0; index < std::ssize(expected); ++index) {
      const int token = index % setup.tokens;
      const int output = index / setup.tokens;
      if (sums->row(token)[output] == expected[index]) continue;
      return fmt::format("{}: {} tokens by {} [{}, {}] in blocks of {}×{} gives {} at [{}, {}], not {}",
                         name_of(target), setup.tokens, name_of(setup.format), setup.outputs, setup.inputs,
                         projection.grid.rows, projection.grid.columns, sums->row(token)[output], token,
                         first + output, expected[index]);
    }
  }
  return "";
}

}  // namespace moekit::test
