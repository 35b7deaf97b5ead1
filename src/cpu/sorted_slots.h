#pragma once

#include <cstdint>
#include <initializer_list>

#include "cpu/experts_hooks.h"
#include "cpu/product_terms.h"
#include "layer/arena.h"
#include "moekit/spec.h"

namespace moekit::cpu {

// A product's rows, and what multiplies them.
struct Term {
  // Has a row for each sorted slot or, with `by_token`, for each token.
  TensorView rows{};
  Factor factor{};
  bool by_token = false;
};

// The live slots of a call, sorted by expert, and the steps of training that go expert by expert.
// Every thread of a parallel region calls each step, which ends with a barrier. No sum depends on the
// threads.
class SortedSlots {
 public:
  SortedSlots(Arena& arena, const LayerSpec& spec, std::int64_t tokens);

  // Room for a row for each slot.
  [[nodiscard]] MutableTensorView take_rows(Arena& arena, DType type, std::int64_t width) const;

  // One thread calls this first.
  void sort(const TensorView& topk_ids);

  [[nodiscard]] std::int32_t live_rows() const { return offsets_[experts_.count]; }
  [[nodiscard]] std::int32_t slot_of(std::int64_t row) const { return slots_[row]; }
  [[nodiscard]] std::int32_t token_of(std::int64_t row) const { return slots_[row] / top_k_; }
  // −1 if the slot is not live.
  [[nodiscard]] std::int32_t row_of(std::int64_t slot) const { return positions_[slot]; }

  // Adds the term to the sums of one group and task.
  void add_term(const Term& term, const RowGroup& group, const Task& task, Sums& sums) const;

  // result[row] = scale·Σ terms
  void multiply(std::initializer_list<Term> terms, const MutableTensorView& result, float scale = 1) const;
  // result[row] = by_token[the row's token]
  void copy_tokens(const TensorView& by_token, const MutableTensorView& result) const;
  // result[expert] = Σ left[row] ⊗ right[row], if `result` is given.
  void sum_outer_products(const TensorView& left, const TensorView& right,
                          const MutableTensorView& result) const;
  // result[expert] = Σ factors[row]·rows[row], if `result` is given. Null factors are ones.
  void sum_rows(const TensorView& rows, const float* factors, const MutableTensorView& result) const;

 private:
  IdRange experts_;
  int top_k_;
  std::int64_t slot_count_;
  std::int32_t* offsets_;
  std::int32_t* slots_;
  std::int32_t* positions_;
  RowGroup* groups_;
  std::int64_t group_count_ = 0;
};

}  // namespace moekit::cpu
