#pragma once

#include "cpu/tasks.h"
#include "moekit/format.h"
#include "moekit/weights.h"

namespace moekit::cpu {

// One matrix for each expert, as a product of training reads it.
struct Factor {
  // [experts, outputs, inputs], of a float type, with any strides. If it is not given, the product is zero.
  TensorView matrices{};
  // Or the transposes of these quantised ones.
  const Projection* transposed_codes = nullptr;
  Format format{};

  // What carries a gradient from a projection's outputs to its inputs.
  static Factor back_through(const TensorView& matrices);
  static Factor back_through(Format format, const Projection& projection);

  [[nodiscard]] bool given() const { return matrices.given() || transposed_codes != nullptr; }
};

// Zeroes what `add_product` adds to.
void clear(Sums& sums, int tokens, const Task& task);

// sums += tokens·factor[expert]ᵀ, for the task's outputs, which start at an even one. No sum's order depends
// on the task.
void add_product(const Factor& factor, std::int64_t expert, const Task& task, const TokenRows& tokens,
                 Sums& sums);

}  // namespace moekit::cpu
