#include "cpu/exact_product.h"

#include <fmt/core.h>

#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/fenced_bytes.h"
#include "cpu/targets_here.h"
#include "layer/noise.h"
#include "layer/scalar.h"

namespace moekit::test {
namespace {

// A matrix of integers from −8 to 7.
class FencedMatrix {
 public:
  FencedMatrix(DType type, int rows, int columns, cpu::Layout layout, std::uint64_t seed)
      : view_(nullptr, type, {rows, columns}), values_(view_.elements()) {
    if (layout == cpu::Layout::outputs_adjacent) view_.strides = {1, rows};
    if (layout == cpu::Layout::strided) view_.strides = {std::int64_t{2} * columns, 2};
    view_.data = memory_.emplace(view_).data();
    for (std::int64_t index = 0; index < view_.elements(); ++index) {
      values_[index] = static_cast<int>(noise::bits(seed, index) % 16) - 8;
      store_float(cpu::address(view_, index / columns, index % columns), type, 0,
                  static_cast<float>(values_[index]));
    }
  }

  [[nodiscard]] TensorView view() const { return view_; }
  [[nodiscard]] const int* row(int index) const { return values_.data() + index * view_.shape[1]; }

 private:
  MutableTensorView view_;
  std::vector<int> values_;
  std::optional<FencedBytes> memory_;
};

}  // namespace

std::string fault_in_product(const ProductCase& setup) {
  const FencedMatrix weights(setup.weight_type, setup.outputs, setup.inputs, setup.layout, 1);
  const FencedMatrix x(setup.token_type, setup.tokens, setup.inputs, cpu::Layout::inputs_adjacent, 2);
  cpu::TokenRows tokens{.dtype = setup.token_type, .count = setup.tokens};
  for (int token = 0; token < setup.tokens; ++token) tokens.rows[token] = cpu::address(x.view(), token);

  const auto sums = std::make_unique<cpu::Sums>();
  for (const cpu::Target target : targets_here()) {
    sums->values.fill(std::numeric_limits<float>::quiet_NaN());
    multiply(target, cpu::Matrix::of(weights.view()), tokens, sums->row(0));
    for (int token = 0; token < setup.tokens; ++token) {
      for (int output = 0; output < setup.outputs; ++output) {
        const int expected = std::inner_product(x.row(token), x.row(token + 1), weights.row(output), 0);
        if (sums->row(token)[output] == static_cast<float>(expected)) continue;
        return fmt::format("{}: {} [{}, {}] by {} [{}, {}] in layout {} gives {} at [{}, {}], not {}",
                           name_of(target), name_of(setup.token_type), setup.tokens, setup.inputs,
                           name_of(setup.weight_type), setup.outputs, setup.inputs,
                           static_cast<int>(setup.layout), sums->row(token)[output], token, output, expected);
      }
    }
  }
  return "";
}

}  // namespace moekit::test
