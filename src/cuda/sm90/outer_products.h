#pragma once

#include "cuda/training/rows.h"

namespace moekit::cuda::sm90 {

// result[expert, m, n] = Σ tokens[row's token, m]·rows[row, n], over the expert's sorted rows.
struct OuterProducts {
  training::SortedSlots sorted;
  // Both have vectors.
  training::Rows tokens;
  training::Rows rows;
  // Its layout is `rows` or `columns`.
  MutableTensorView result;
  // Zero between launches.
  unsigned* next_ticket;
  int multiprocessors;
};

void sum_outer_products(const OuterProducts& products, void* stream);

}  // namespace moekit::cuda::sm90
