#include "support/quantized_data.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "layer/input_scale.h"
#include "layer/integer.h"

namespace moekit::test {
namespace {

using Random = std::mt19937_64;

double uniform(Random& random) { return static_cast<double>(random() >> 11) * 0x1p-53; }

// Spread evenly over four octaves, with a root mean square of 1.
double wide_factor(Random& random) { return std::exp2(4 * uniform(random)) / 6.8; }

// Larger tensors repeat with this period. It is a prime, so no stride or offset that is wrong hides behind
// it.
constexpr std::int64_t kPeriod = 4'194'301;

template <typename Value>
void generate(Tensor& tensor, Value value) {
  if (!tensor.view.given()) return;
  const std::int64_t count = tensor.view.elements();
  std::vector<double> values(tensor.view.is_contiguous() ? std::min(count, kPeriod) : count);
  std::ranges::generate(values, value);
  tensor.assign_repeating(values);
}

// Returns the root mean square of what the codes mean.
double draw_codes(Tensor& codes, Format format, bool positive, Random& random) {
  if (is_four_bit(format)) {
    const int first_positive = format == Format::int4 ? 9 : 1;
    const auto nibble = [&] { return positive ? first_positive + random() % 7 : random() % 16; };
    generate(codes, [&] {
      const auto low = nibble();
      return low + 16 * nibble();
    });
    return format == Format::int4 ? 5 : 3;
  }
  const auto sign = [&] { return positive || random() % 2 == 0 ? 1 : -1; };
  if (format == Format::int8) {
    generate(codes, [&] {
      return positive ? 1 + static_cast<int>(random() % 127) : static_cast<int>(random() % 256) - 128;
    });
    return 74;
  }
  generate(codes, [&] {
    const double fraction = uniform(random);
    return sign() * (positive ? 32 + 300 * fraction : E4M3::kLargest * fraction * fraction);
  });
  return 200;
}

}  // namespace

Scales::Scales(const LayerCase& setup, Device device, const MatrixShape& shape, bool transposed) {
  const Format format = setup.layer.format;
  if (!is_quantized(format)) return;
  const ScaleGrid grid = setup.grid();
  std::vector<std::int64_t> sizes = {shape.experts, ceil_div(shape.outputs + grid.row_offset, grid.rows),
                                     ceil_div(shape.inputs + grid.column_offset, grid.columns)};
  if (transposed) std::swap(sizes[1], sizes[2]);
  const auto tensor = [&](DType type) {
    return Tensor(device, type, sizes, setup.weight_spacing, setup.fence);
  };
  blocks = tensor(setup.quantized.scale_type.value_or(usual_scale_type(format)));
  if (setup.quantized.zero_points) zero_points = tensor(DType::uint8);
  if (format == Format::nvfp4)
    globals = Tensor(device, DType::fp32, {shape.experts}, Spacing::packed, setup.fence);
}

void Scales::draw_with(Tensor& codes, Format format, const Draw& draw) {
  Random random(draw.seed);
  double step = draw.size / draw_codes(codes, format, draw.positive, random);
  generate(zero_points, [&] { return random() % (draw.positive ? 9 : 16); });
  if (globals.view.given()) {
    constexpr double kBlockSize = 150;
    generate(globals, [&] { return step / kBlockSize * wide_factor(random); });
    step = kBlockSize;
  }
  // E8M0 rounds up.
  if (blocks.view.dtype == DType::e8m0) step /= std::numbers::sqrt2;
  generate(blocks, [&] { return step * wide_factor(random); });
}

void Scales::fill_with(Tensor& codes, Format format, double value) {
  int exponent = 0;
  const double code = 8 * std::frexp(value, &exponent);
  const bool fp4 = format == Format::mxfp4 || format == Format::nvfp4;
  const int nibble = fp4 ? E2M1::encode(static_cast<float>(code)) : Int4::encode(static_cast<float>(code));
  codes.fill(is_four_bit(format) ? 17 * nibble : code);
  zero_points.fill(Int4::kMiddle);
  globals.fill(std::ldexp(1, exponent - 3));
  blocks.fill(globals.view.given() ? 1 : std::ldexp(1, exponent - 3));
}

Transform::Transform(const LayerCase& setup, Device device, int width) {
  const QuantizedOptions& options = setup.quantized;
  const std::int64_t experts = options.one_transform ? 1 : setup.layer.experts;
  if (options.order)
    order = Tensor(device, DType::int32, {experts, width}, setup.weight_spacing, setup.fence);
  if (options.pre_scale) {
    pre_scale = Tensor(device, *options.pre_scale, {experts, width}, setup.weight_spacing, setup.fence);
  }
  if (has_static_scale(setup.layer.input_format)) {
    scale = Tensor(device, DType::fp32, {experts}, Spacing::packed, setup.fence);
  }
}

void Transform::draw(InputFormat format, const Draw& draw) {
  Random random(draw.seed);
  std::vector<double> orders(order.view.elements());
  for (auto row = orders.begin(); row != orders.end(); row += order.view.shape[1]) {
    std::iota(row, row + order.view.shape[1], 0);
    std::shuffle(row, row + order.view.shape[1], random);
  }
  if (order.view.given()) order.assign(orders);
  generate(pre_scale, [&] { return wide_factor(random); });
  // The lowest of these saturate at 1.5 times the inputs' size, so that a wrong scale shows.
  const double top = E4M3::kLargest * (format == InputFormat::nvfp4 ? E2M1::kLargest : 1);
  generate(scale, [&] { return 10 * draw.size / top * wide_factor(random); });
}

InputTransform Transform::view(int experts) const {
  const auto for_all_experts = [&](TensorView view) {
    if (view.given() && view.shape[0] != experts) view.strides[0] = 0;
    if (view.given()) view.shape[0] = experts;
    return view;
  };
  return {for_all_experts(order.view), for_all_experts(pre_scale.view), for_all_experts(scale.view)};
}

}  // namespace moekit::test
