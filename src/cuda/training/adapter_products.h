#pragma once

#include <array>

#include "cuda/training/rows.h"
#include "layer/integer.h"

// Products of sorted rows and adapters. One side is only as wide as the rank, so memory limits them, and a
// GEMM's tile would be nearly empty. Adapters are read where they lie, through any strides.
namespace moekit::cuda::training {

// An adapter's A or B as [experts, length, rank]. The B of gate and that of up are two parts of one.
struct ThinMatrices {
  std::array<Strided, 2> parts;
  PartOrder order;
  int rank;

  static ThinMatrices of_b(const TensorView& b) {
    return {
        {Strided::of(b)}, {.outputs_per_part = static_cast<int>(b.shape[1])}, static_cast<int>(b.shape[2])};
  }
  static ThinMatrices of_a(const TensorView& a) { return of_b(a.transposed(1, 2)); }
};

// Rows of a rank's width are padded with zeros to this.
constexpr int padded_rank(int rank) { return round_up(rank, 16); }

class AdapterProducts {
 public:
  // For tensor cores, all rows must have vectors, and the parts' lengths be multiples of 8.
  AdapterProducts(const SortedSlots& sorted, bool tensor_cores, void* stream, bool batch_invariant = false)
      : sorted_(sorted), tensor_cores_(tensor_cores), batch_invariant_(batch_invariant), stream_(stream) {}

  // Writes scale·input·matrices at `result`, and returns those rows.
  Rows shrink(const Rows& input, const ThinMatrices& matrices, float scale, void* result) const;

  enum class Mode : std::uint8_t { overwrite, add };
  // result = thin·matricesᵀ, where `thin` is from `shrink`.
  void widen(const Rows& thin, const ThinMatrices& matrices, void* result, std::int64_t stride,
             Mode mode) const;

 private:
  SortedSlots sorted_;
  bool tensor_cores_;
  bool batch_invariant_;
  void* stream_;
};

}  // namespace moekit::cuda::training
