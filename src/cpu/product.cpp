#include "cpu/product.h"

namespace moekit::cpu {

Matrix Matrix::of(const TensorView& weight, std::int64_t expert) {
  const int out = weight.rank - 2;
  const int in = weight.rank - 1;
  Layout layout = Layout::strided;
  if (weight.strides[in] == 1 || weight.shape[in] == 1) {
    layout = Layout::inputs_adjacent;
  } else if (weight.strides[out] == 1 || weight.shape[out] == 1) {
    layout = Layout::outputs_adjacent;
  }
  return {.data = address(weight, expert),
          .dtype = weight.dtype,
          .layout = layout,
          .outputs = weight.shape[out],
          .inputs = weight.shape[in],
          .output_stride = weight.strides[out],
          .input_stride = weight.strides[in]};
}

Matrix Matrix::slice(std::int64_t first_output, std::int64_t count) const {
  Matrix part = *this;
  part.data = static_cast<const std::byte*>(data) + first_output * output_stride * size_of(dtype);
  part.outputs = count;
  return part;
}

void multiply(Target target, const Matrix& weights, const TokenRows& tokens, float* sums) {
  const PerTarget<MultiplyKernel>& kernels = weights.dtype == DType::bf16   ? kMultiplyBf16
                                             : weights.dtype == DType::fp16 ? kMultiplyFp16
                                                                            : kMultiplyFp32;
  kernels[static_cast<int>(target)](weights, tokens, sums);
}

}  // namespace moekit::cpu
