#include "cpu/inputs.h"

#include <algorithm>

#include "cpu/gather.h"
#include "layer/input_scale.h"
#include "layer/scalar.h"

namespace moekit::cpu {

InputReader::InputReader(Target target, const Rule& rule, const TokenRows& tokens)
    : kernels_(input_kernels(target)),
      rule_(rule),
      tokens_(tokens),
      static_scale_(has_static_scale(rule.format)
                        ? load_float(address(rule.transform.scale, rule.expert), DType::fp32, 0)
                        : 0) {
  for (int token = 0; token < tokens.count; ++token) {
    row_scales_[token] = rule.format == InputFormat::fp8_token
                             ? input_scale(rule.format, largest_in_row(token), 0)
                             : static_scale_;
  }
}

void InputReader::read(int token, std::int64_t first, int count, float* to) const {
  for (int done = 0; done < count; done += kPiece) {
    read_transformed(token, first + done, std::min(kPiece, count - done), to + done);
  }
  if (rule_.format == InputFormat::plain) return;
  const int group = input_group(rule_.format);
  if (group == 0) return kernels_.quantize(to, count, rule_.format, row_scales_[token]);
  for (int done = 0; done < count; done += group) {
    const int size = std::min(group, count - done);
    const float scale = input_scale(rule_.format, kernels_.largest_magnitude(to + done, size), static_scale_);
    kernels_.quantize(to + done, size, rule_.format, scale);
  }
}

void InputReader::read_transformed(int token, std::int64_t first, int count, float* to) const {
  const TensorView& order = rule_.transform.order;
  const TensorView& pre_scale = rule_.transform.pre_scale;
  const void* row = tokens_.rows[token];
  alignas(64) std::array<std::byte, kPiece * sizeof(float)> gathered;
  if (order.given()) {
    const auto* inputs = static_cast<const std::int32_t*>(address(order, rule_.expert, first));
    with_bits_of(tokens_.dtype, [&, step = order.strides[1], width = rule_.inputs]<typename Bits>(Bits) {
      for (int index = 0; index < count; ++index) {
        const std::int32_t input = inputs[index * step];
        // An entry outside the row gives all ones, which is NaN in every float type.
        auto bits = static_cast<Bits>(-1);
        if (input >= 0 && input < width)
          std::memcpy(&bits, static_cast<const Bits*>(row) + input, sizeof(Bits));
        std::memcpy(gathered.data() + index * sizeof(Bits), &bits, sizeof(Bits));
      }
    });
    kernels_.widen(gathered.data(), tokens_.dtype, 0, count, to);
  } else {
    kernels_.widen(row, tokens_.dtype, first, count, to);
  }
  if (!pre_scale.given()) return;
  alignas(64) std::array<float, kPiece> factors;
  gather(address(pre_scale, rule_.expert, first), pre_scale.dtype, pre_scale.strides[1], count,
         gathered.data());
  kernels_.widen(gathered.data(), pre_scale.dtype, 0, count, factors.data());
  kernels_.multiply_and_round(to, count, factors.data(), tokens_.dtype);
}

float InputReader::largest_in_row(int token) const {
  float largest = 0;
  alignas(64) std::array<float, kPiece> values;
  for (std::int64_t first = 0; first < rule_.inputs; first += kPiece) {
    const int count = static_cast<int>(std::min<std::int64_t>(kPiece, rule_.inputs - first));
    read_transformed(token, first, count, values.data());
    largest = std::max(largest, kernels_.largest_magnitude(values.data(), count));
  }
  return largest;
}

}  // namespace moekit::cpu
