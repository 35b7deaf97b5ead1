#include "cpu/linear.h"

#include <gtest/gtest.h>

#include "layer/reference.h"
#include "support/tensor.h"

namespace moekit::test {
namespace {

constexpr Device kCpu = Device::cpu();

// Small integers, so that the one rounding is the only error.
Tensor integers(DType type, std::int64_t rows, std::int64_t columns, int period) {
  std::vector<double> values(rows * columns);
  for (int index = 0; index < std::ssize(values); ++index) values[index] = index * 7 % period - 3;
  Tensor tensor(kCpu, type, {rows, columns}, Spacing::misaligned);
  tensor.assign(values);
  return tensor;
}

void check_linear(DType x_type, DType weight_type, DType y_type, bool transposed) {
  constexpr int kTokens = 50;
  constexpr int kIn = 37;
  constexpr int kOut = 70;
  const Tensor x = integers(x_type, kTokens, kIn, 31);
  const Tensor stored =
      transposed ? integers(weight_type, kIn, kOut, 29) : integers(weight_type, kOut, kIn, 29);
  const TensorView weight = transposed ? stored.view.transposed(0, 1) : stored.view;
  const Tensor bias_column = integers(weight_type, kOut, 1, 11);
  const TensorView bias(bias_column.view.data, weight_type, {kOut}, {bias_column.view.strides[0]});
  const Tensor y = integers(y_type, kTokens, kOut, 13);

  const Projection one_expert{
      {weight.data, weight_type, {1, kOut, kIn}, {0, weight.strides[0], weight.strides[1]}},
      {bias.data, weight_type, {1, kOut}, {0, bias.strides[0]}}};
  std::vector<double> expected = reference::project(one_expert, x.values());
  const std::vector<double> addend = y.values();
  for (std::size_t index = 0; index < expected.size(); ++index) {
    expected[index] = reference::rounded(expected[index] + addend[index], y_type);
  }
  cpu::linear({.x = x.view, .weight = weight, .bias = bias, .addend = y.view, .y = y.view}, {.threads = 3});
  EXPECT_EQ(y.values(), expected);
  EXPECT_TRUE(y.memory.guards_intact());
}

TEST(CpuLinear, AddsBiasAndAddendAndRoundsOnce) {
  for (const bool transposed : {false, true}) {
    check_linear(DType::bf16, DType::bf16, DType::bf16, transposed);
    check_linear(DType::bf16, DType::fp32, DType::fp32, transposed);
    check_linear(DType::fp32, DType::bf16, DType::fp16, transposed);
    check_linear(DType::fp16, DType::fp16, DType::fp32, transposed);
  }
}

TEST(CpuLinear, NeedsNoBiasAndNoAddend) {
  const Tensor x = Tensor::of(kCpu, DType::bf16, {1, 2}, {1, 2});
  const Tensor weight = Tensor::of(kCpu, DType::bf16, {2, 2}, {3, 4, 5, 6});
  const Tensor y(kCpu, DType::fp32, {1, 2});
  cpu::linear({.x = x.view.slice(0, 0, 0), .weight = weight.view, .y = y.view.slice(0, 0, 0)}, {});
  cpu::linear({.x = x.view, .weight = weight.view, .y = y.view}, {});
  EXPECT_EQ(y.values(), (std::vector<double>{11, 17}));
}

}  // namespace
}  // namespace moekit::test
