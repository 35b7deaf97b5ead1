#include "moekit/tensor.h"

#include <fmt/format.h>

#include <algorithm>

#include "layer/fail.h"

namespace moekit {

std::string_view name_of(DType type) {
  constexpr std::array<std::string_view, 9> kNames = {"fp32",     "fp16", "bf16", "int32", "int64",
                                                      "fp8_e4m3", "e8m0", "int8", "uint8"};
  return kNames.at(static_cast<std::size_t>(type));
}

TensorLayout::TensorLayout(DType type, std::span<const std::int64_t> sizes,
                           std::span<const std::int64_t> steps)
    : dtype(type), rank(static_cast<int>(sizes.size())) {
  if (rank > kMaxRank) fail("a tensor has at most {} dimensions, got {}", kMaxRank, rank);
  if (!steps.empty() && steps.size() != sizes.size()) {
    fail("a tensor of {} dimensions needs as many strides, got {}", rank, steps.size());
  }
  std::int64_t row_major = 1;
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (sizes[dim] < 0) fail("a tensor's sizes cannot be negative, got [{}]", fmt::join(sizes, ", "));
    shape[dim] = sizes[dim];
    strides[dim] = steps.empty() ? row_major : steps[dim];
    if (__builtin_mul_overflow(row_major, std::max<std::int64_t>(sizes[dim], 1), &row_major)) {
      fail("a tensor of shape [{}] has more than 2^63 elements", fmt::join(sizes, ", "));
    }
  }
}

std::int64_t TensorLayout::elements() const {
  std::int64_t count = given() ? 1 : 0;
  for (int dim = 0; dim < rank; ++dim) count *= shape[dim];
  return count;
}

bool TensorLayout::is_contiguous() const {
  std::int64_t row_major = 1;
  for (int dim = rank - 1; dim >= 0; --dim) {
    if (shape[dim] > 1 && strides[dim] != row_major) return elements() == 0;
    row_major *= shape[dim];
  }
  return true;
}

std::string TensorLayout::shape_text() const {
  return fmt::format("[{}]", fmt::join(shape.begin(), shape.begin() + rank, ", "));
}

}  // namespace moekit
