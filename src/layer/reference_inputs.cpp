#include "layer/reference_inputs.h"

#include <algorithm>
#include <cmath>

#include "layer/check.h"
#include "layer/reference.h"
#include "layer/reference_codes.h"

namespace moekit::reference {
namespace {

float power_of_two_above(float value) {
  if (!std::isfinite(value)) return value;
  int exponent = 0;
  const float fraction = std::frexp(std::max(value, 0x1p-127F), &exponent);
  return std::ldexp(1.0F, fraction == 0.5F ? exponent - 1 : exponent);
}

// An input format other than `plain`. Scales and quotients are fp32 by the formats' definition.
class InputRule {
 public:
  InputRule(InputFormat format, const InputTransform& transform)
      : format_(format),
        magnitudes_(format == InputFormat::mxfp4 || format == InputFormat::nvfp4 ? e2m1_magnitudes()
                                                                                 : e4m3_magnitudes()),
        static_scale_(transform.scale.given() ? static_cast<float>(values_of(transform.scale)[0]) : 0) {}

  // Calls action(first, end) for each run of values that share a scale.
  template <typename Action>
  void for_each_group(std::int64_t values, std::int64_t width, const Action& action) const {
    const std::int64_t group = group_size(width);
    for (std::int64_t row = 0; row < values; row += width) {
      for (std::int64_t first = 0; first < width; first += group) {
        action(row + first, row + std::min(first + group, width));
      }
    }
  }

  [[nodiscard]] float scale(double largest) const {
    using enum InputFormat;
    const auto top = static_cast<float>(magnitudes_.back());
    if (format_ == fp8_static) return static_scale_;
    if (format_ == nvfp4) {
      if (static_scale_ == 0) return 0;
      const float relative = static_cast<float>(largest) / (top * static_scale_);
      return static_cast<float>(nearest(e4m3_magnitudes(), relative)) * static_scale_;
    }
    const float exact = static_cast<float>(largest) / top;
    return format_ == fp8_token || format_ == fp8_block ? exact : power_of_two_above(exact);
  }

  [[nodiscard]] double round(double value, float scale) const {
    return scale == 0 ? 0 : nearest(magnitudes_, static_cast<float>(value) / scale) * scale;
  }

 private:
  [[nodiscard]] std::int64_t group_size(std::int64_t width) const {
    using enum InputFormat;
    if (format_ == fp8_static || format_ == fp8_token) return width;
    if (format_ == fp8_block || format_ == fp8_block_e8m0) return 128;
    return format_ == nvfp4 ? 16 : 32;
  }

  InputFormat format_;
  std::span<const double> magnitudes_;
  float static_scale_;
};

}  // namespace

std::vector<double> transformed(const LayerSpec& spec, const InputTransform& transform,
                                std::span<const double> rows, std::int64_t width) {
  const std::vector<double> order = values_of(transform.order);
  const std::vector<double> pre_scale = values_of(transform.pre_scale);
  for (const double input : order) {
    check_range("each entry of an input order", static_cast<std::int64_t>(input), 0, width - 1);
  }
  std::vector<double> result(rows.size());
  for (std::int64_t row = 0; row < std::ssize(rows); row += width) {
    for (std::int64_t column = 0; column < width; ++column) {
      const double value = rows[row + (order.empty() ? column : static_cast<std::int64_t>(order[column]))];
      result[row + column] = pre_scale.empty() ? value : rounded(value * pre_scale[column], spec.io_type());
    }
  }
  return result;
}

std::vector<double> quantized(const LayerSpec& spec, const InputTransform& transform,
                              std::vector<double> rows, std::int64_t width) {
  if (spec->input_format == InputFormat::plain) return rows;
  const InputRule rule(spec->input_format, transform);
  rule.for_each_group(std::ssize(rows), width, [&](std::int64_t first, std::int64_t end) {
    double largest = 0;
    for (std::int64_t index = first; index < end; ++index) largest = std::max(largest, std::abs(rows[index]));
    const float scale = rule.scale(largest);
    for (std::int64_t index = first; index < end; ++index) rows[index] = rule.round(rows[index], scale);
  });
  return rows;
}

std::vector<double> quantized_reach(const LayerSpec& spec, const InputTransform& transform,
                                    std::span<const double> nominal, std::span<const double> one_end,
                                    std::span<const double> other_end, std::int64_t width) {
  const InputRule rule(spec->input_format, transform);
  std::vector<double> reach(nominal.size());
  rule.for_each_group(std::ssize(nominal), width, [&](std::int64_t first, std::int64_t end) {
    double least_largest = 0;
    double most_largest = 0;
    for (std::int64_t index = first; index < end; ++index) {
      const double one = std::abs(one_end[index]);
      const double other = std::abs(other_end[index]);
      least_largest =
          std::max(least_largest, one_end[index] * other_end[index] > 0 ? std::min(one, other) : 0);
      most_largest = std::max({most_largest, one, other});
    }
    for (const float scale : {rule.scale(least_largest), rule.scale(most_largest)}) {
      for (std::int64_t index = first; index < end; ++index) {
        for (const double value : {one_end[index], other_end[index]}) {
          reach[index] = std::max(reach[index], std::abs(rule.round(value, scale) - nominal[index]));
        }
      }
    }
  });
  return reach;
}

}  // namespace moekit::reference
