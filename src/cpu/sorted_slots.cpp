#include "cpu/sorted_slots.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/gather.h"
#include "cpu/sort.h"
#include "layer/integer.h"

namespace moekit::cpu {
namespace {

// Rounds a row of sums into elements that lie `step` apart.
void store_spaced(const float* sums, int count, void* to, DType type, std::int64_t step) {
  const RowKernels& kernels = row_kernels(best_target());
  if (step == 1) return kernels.store(sums, count, to, type);
  std::array<std::byte, kMaxProductOutputs * sizeof(float)> rounded;
  kernels.store(sums, count, rounded.data(), type);
  with_bits_of(type, [&]<typename Bits>(Bits) {
    for (int index = 0; index < count; ++index)
      std::memcpy(static_cast<Bits*>(to) + index * step, &rounded[index * sizeof(Bits)], sizeof(Bits));
  });
}

// result = leftᵀ·right, for as many rows and columns of `result` as one product has.
void outer_product(const TensorView& left, const TensorView& right, const MutableTensorView& result) {
  constexpr std::int64_t kDepth = 512;
  const Task task{0, 0, static_cast<int>(right.shape[1])};
  std::array<float, kMaxProductTokens * kDepth> room;
  const MutableTensorView columns(room.data(), left.dtype, {kMaxProductTokens, kDepth});
  TokenRows tokens{.dtype = left.dtype, .count = static_cast<int>(left.shape[1])};
  Sums sums;
  clear(sums, tokens.count, task);
  for (std::int64_t first = 0; first < left.shape[0]; first += kDepth) {
    const std::int64_t depth = std::min(kDepth, left.shape[0] - first);
    for (int column = 0; column < tokens.count; ++column) {
      gather(address(left, first, column), left.dtype, left.strides[0], static_cast<int>(depth),
             address(columns, column));
      tokens.rows[column] = address(columns, column);
    }
    const TensorView turned(address(right, first), right.dtype, {1, task.outputs, depth},
                            {0, 1, right.strides[0]});
    add_product({turned}, 0, task, tokens, sums);
  }
  for (int row = 0; row < tokens.count; ++row)
    store_spaced(sums.row(row), task.outputs, address(result, 0, row), result.dtype, result.strides[2]);
}

// Vectors should run along a long side of the matrices, and if both are long, along the one that is adjacent.
bool is_better_turned(const TensorLayout& matrices) {
  if (std::min(matrices.shape[1], matrices.shape[2]) < kSumsPadding)
    return matrices.shape[1] > matrices.shape[2];
  return matrices.strides[1] < matrices.strides[2];
}

}  // namespace

SortedSlots::SortedSlots(Arena& arena, const LayerSpec& spec, std::int64_t tokens)
    : experts_{spec->first_expert, spec->experts},
      top_k_(spec->top_k),
      slot_count_(tokens * top_k_),
      offsets_(arena.take<std::int32_t>(spec->experts + 1)),
      slots_(arena.take<std::int32_t>(slot_count_)),
      positions_(arena.take<std::int32_t>(slot_count_)),
      groups_(arena.take<RowGroup>(spec->experts + slot_count_ / kMaxProductTokens)) {}

MutableTensorView SortedSlots::take_rows(Arena& arena, DType type, std::int64_t width) const {
  return {arena.take(slot_count_ * width * size_of(type)), type, {slot_count_, width}};
}

void SortedSlots::sort(const TensorView& topk_ids) {
  sort_by_expert(experts_, {.topk_ids = topk_ids,
                            .offsets = {offsets_, DType::int32, {experts_.count + 1}},
                            .slots = {slots_, DType::int32, {slot_count_}},
                            .positions = {positions_, DType::int32, {slot_count_}}});
  for (std::int32_t expert = 0; expert < experts_.count; ++expert) {
    for (std::int32_t row = offsets_[expert]; row < offsets_[expert + 1]; row += kMaxProductTokens)
      groups_[group_count_++] = {expert, row, std::min(kMaxProductTokens, offsets_[expert + 1] - row)};
  }
}

void SortedSlots::add_term(const Term& term, const RowGroup& group, const Task& task, Sums& sums) const {
  if (!term.factor.given()) return;
  TokenRows tokens{.dtype = term.rows.dtype, .count = group.rows};
  for (int index = 0; index < group.rows; ++index) {
    const std::int32_t row = group.first_row + index;
    tokens.rows[index] = address(term.rows, term.by_token ? token_of(row) : row);
  }
  add_product(term.factor, group.expert, task, tokens, sums);
}

void SortedSlots::multiply(std::initializer_list<Term> terms, const MutableTensorView& result,
                           float scale) const {
  const RowKernels& kernels = row_kernels(best_target());
  const TaskGrid tasks(group_count_, result.shape[1], Layout::outputs_adjacent, kMaxProductOutputs,
                       omp_get_num_threads());
#pragma omp for schedule(dynamic)
  for (std::int64_t index = 0; index < tasks.size(); ++index) {
    const Task task = tasks[index];
    const RowGroup& group = groups_[task.group];
    Sums sums;
    clear(sums, group.rows, task);
    for (const Term& term : terms) add_term(term, group, task, sums);
    for (int row = 0; row < group.rows; ++row) {
      if (scale != 1) kernels.scale(sums.row(row), task.outputs, scale);
      kernels.store(sums.row(row), task.outputs, address(result, group.first_row + row, task.first_output),
                    result.dtype);
    }
  }
}

void SortedSlots::copy_tokens(const TensorView& by_token, const MutableTensorView& result) const {
#pragma omp for schedule(static)
  for (std::int32_t row = 0; row < live_rows(); ++row) {
    std::memcpy(address(result, row), address(by_token, token_of(row)),
                result.shape[1] * size_of(result.dtype));
  }
}

void SortedSlots::sum_outer_products(const TensorView& left, const TensorView& right,
                                     const MutableTensorView& result) const {
  if (!result.given()) return;
  if (is_better_turned(result)) return sum_outer_products(right, left, result.transposed(1, 2));
#pragma omp for schedule(dynamic) collapse(3)
  for (int expert = 0; expert < experts_.count; ++expert) {
    for (std::int64_t column = 0; column < result.shape[2]; column += kMaxProductOutputs) {
      for (std::int64_t row = 0; row < result.shape[1]; row += kMaxProductTokens) {
        const std::int64_t rows = std::min<std::int64_t>(kMaxProductTokens, result.shape[1] - row);
        const std::int64_t columns = std::min<std::int64_t>(kMaxProductOutputs, result.shape[2] - column);
        const std::int32_t first = offsets_[expert];
        const std::int32_t count = offsets_[expert + 1] - first;
        outer_product(left.slice(0, first, count).slice(1, row, rows),
                      right.slice(0, first, count).slice(1, column, columns),
                      result.slice(0, expert, 1).slice(1, row, rows).slice(2, column, columns));
      }
    }
  }
}

void SortedSlots::sum_rows(const TensorView& rows, const float* factors,
                           const MutableTensorView& result) const {
  if (!result.given()) return;
  const RowKernels& kernels = row_kernels(best_target());
#pragma omp for schedule(dynamic) collapse(2)
  for (int expert = 0; expert < experts_.count; ++expert) {
    for (std::int64_t column = 0; column < result.shape[1]; column += kMaxProductOutputs) {
      const int count =
          static_cast<int>(std::min<std::int64_t>(kMaxProductOutputs, result.shape[1] - column));
      alignas(kCacheLine) std::array<float, kMaxProductOutputs> sums{};
      for (std::int32_t row = offsets_[expert]; row < offsets_[expert + 1]; ++row) {
        kernels.add(sums.data(), count, factors == nullptr ? 1 : factors[row], address(rows, row, column),
                    rows.dtype);
      }
      store_spaced(sums.data(), count, address(result, expert, column), result.dtype, result.strides[1]);
    }
  }
}

}  // namespace moekit::cpu
