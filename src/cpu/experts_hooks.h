#pragma once

#include <cstdint>

#include "cpu/tasks.h"

namespace moekit::cpu {

// Consecutive sorted rows of one expert, few enough for one product.
struct RowGroup {
  std::int32_t expert;
  std::int32_t first_row;
  std::int32_t rows;
};

// Where a task's sums lie in each row of a Sums: output i at first + i·step.
struct SumsColumns {
  int first = 0;
  int step = 1;
};

// Where training and adapters join a run of the experts. Rows are in the order of `sort_by_expert`.
class ExpertsHooks {
 public:
  virtual ~ExpertsHooks() = default;

  // These get a product's sums, before the routing weight and the bias.
  virtual void add_to_gate_up(const RowGroup& group, const Task& task, Sums& sums, SumsColumns gate,
                              SumsColumns up) const = 0;
  virtual void add_to_down(const RowGroup& group, const Task& task, Sums& sums) const = 0;
  // Gets what the activation is about to read.
  virtual void save(std::int64_t row, const Task& task, const float* gate, const float* up) const = 0;
  // Every thread calls it between the two GEMMs, when all activations are stored. It ends with a barrier.
  virtual void between_gemms(const TensorView& activations) const = 0;
};

}  // namespace moekit::cpu
