#pragma once

#include <array>
#include <cstdint>

#include "cpu/product.h"
#include "cpu/rows.h"
#include "moekit/device.h"

// What the experts and the dense projection share, to run products as parallel tasks.
namespace moekit::cpu {

int thread_count(const Execution& execution);

// One group of tokens, times some of the outputs.
struct Task {
  std::int64_t group;
  std::int64_t first_output;
  int outputs;
};

// Cuts `groups` groups of tokens by `outputs` into enough tasks to keep `threads` busy until the end.
// No sum depends on the cut.
class TaskGrid {
 public:
  TaskGrid(std::int64_t groups, std::int64_t outputs, Layout layout, int max_width, int threads);

  [[nodiscard]] std::int64_t size() const { return groups_ * tasks_per_group_; }
  [[nodiscard]] Task operator[](std::int64_t index) const;

 private:
  std::int64_t groups_;
  std::int64_t outputs_;
  std::int64_t width_;
  std::int64_t tasks_per_group_;
};

// A task's part of a bias that has any type and stride.
class Bias {
 public:
  // `bias` is [outputs] or [experts, outputs], or not given.
  Bias(const TensorView& bias, std::int64_t expert, const Task& task);

  void add_to(const RowKernels& kernels, float* sums) const {
    if (count_ > 0) kernels.add(sums, count_, 1, values_.data(), DType::fp32);
  }

 private:
  int count_;
  std::array<float, kMaxProductOutputs> values_;
};

}  // namespace moekit::cpu
