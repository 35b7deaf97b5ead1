#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "cpu/product.h"
#include "cpu/rows.h"

namespace moekit::parallel {

// A piece of a row, in fp32 on the stack. It starts as zeros. Each row that it is given is a whole one.
class CpuSums {
 public:
  static constexpr int kWidth = 128;
  static_assert(kWidth % cpu::kSumsPadding == 0);

  CpuSums(std::int64_t first, std::int64_t row_width)
      : first_(first), count_(static_cast<int>(std::min<std::int64_t>(kWidth, row_width - first))) {}

  void add(const void* row, DType type, float factor = 1) {
    kernels().add(sums_.data(), count_, factor, static_cast<const std::byte*>(row) + first_ * size_of(type),
                  type);
  }

  void store(void* row, DType type) const {
    kernels().store(sums_.data(), count_, static_cast<std::byte*>(row) + first_ * size_of(type), type);
  }

  [[nodiscard]] std::span<float> values() { return std::span(sums_).first(count_); }

 private:
  static const cpu::RowKernels& kernels() {
    static const cpu::RowKernels& best = cpu::row_kernels(cpu::best_target());
    return best;
  }

  alignas(64) std::array<float, kWidth> sums_{};
  std::int64_t first_;
  int count_;
};

}  // namespace moekit::parallel
