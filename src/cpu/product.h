#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/target.h"
#include "moekit/tensor.h"

// The unit of work of every CPU GEMM: a few tokens times a range of one matrix's outputs.
namespace moekit::cpu {

inline constexpr int kMaxProductTokens = 48;
inline constexpr int kMaxProductOutputs = 1024;
// Rows of sums are read and written in whole multiples of this.
inline constexpr int kSumsPadding = 64;
// The extra cache line keeps the rows in different cache sets.
inline constexpr int kSumsStride = kMaxProductOutputs + 16;

// A tile is up to this many tokens, by this many rows of [out, in] weights, by up to this many inputs.
inline constexpr int kTileTokens = 6;
inline constexpr int kTileRows = 4;
inline constexpr int kDotDepth = 768;

inline constexpr int kCacheLine = 64;

// Which kernel reads a matrix.
enum class Layout : std::uint8_t {
  inputs_adjacent,   // [out, in]
  outputs_adjacent,  // [in, out]
  strided,           // anything else; each tile is copied before it is read
};

// Weights in the caller's memory. Strides count elements.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::fp32;
  Layout layout = Layout::strided;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  std::int64_t output_stride = 0;
  std::int64_t input_stride = 0;

  // The matrix in the last two dimensions of `weight`.
  static Matrix of(const TensorView& weight, std::int64_t expert = 0);
  [[nodiscard]] Matrix slice(std::int64_t first_output, std::int64_t count) const;
};

class InputReader;

// Rows of inputs, each with adjacent elements.
struct TokenRows {
  DType dtype = DType::fp32;
  int count = 0;
  std::array<const void*, kMaxProductTokens> rows{};
  // If given, the rows are read through it.
  const InputReader* reader = nullptr;
};

// Lives on a thread's stack, so that no workspace depends on the number of threads.
struct alignas(64) Sums {
  std::array<float, std::size_t{kMaxProductTokens} * kSumsStride> values;

  float* row(int token) { return values.data() + std::ptrdiff_t{token} * kSumsStride; }
};

// sums[token·kSumsStride + output] = Σ tokens[token][input]·weights[output][input], with zeros up to the
// next multiple of kSumsPadding outputs. The order of each sum depends only on the target, the layout and the
// number of inputs.
void multiply(Target target, const Matrix& weights, const TokenRows& tokens, float* sums);

using MultiplyKernel = void (*)(const Matrix& weights, const TokenRows& tokens, float* sums);
// One source file for each, under formats/.
extern const PerTarget<MultiplyKernel> kMultiplyFp32;
extern const PerTarget<MultiplyKernel> kMultiplyFp16;
extern const PerTarget<MultiplyKernel> kMultiplyBf16;

// The address of tensor[row][column].
template <typename Void>
Void* address(const BasicTensorView<Void>& tensor, std::int64_t row, std::int64_t column = 0) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(tensor.data) +
         (row * tensor.strides[0] + column * tensor.strides[1]) * size_of(tensor.dtype);
}

}  // namespace moekit::cpu
