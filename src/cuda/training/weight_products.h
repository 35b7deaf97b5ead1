#pragma once

#include <array>

#include "cuda/training/adapter_copy.h"
#include "cuda/training/gemm_kernels.h"
#include "cuda/training/rows.h"
#include "layer/arena.h"

namespace moekit::cuda::training {

// A matrix of [outputs, inputs] for each expert. Gate and up are two parts of one.
struct WeightMatrices {
  std::array<Projection, 2> parts;
  PartOrder order;
  int inputs;
  Format format;
};

// What the GEMM itself does beside a product, if it can.
struct ProductExtras {
  // If `a` is given, thin·a is added.
  Rows thin{};
  TensorView a{};
  Derivative derivative{};
  SumTaps taps{};
};

// Takes gradients back through the layer's weights. Those that the kernel cannot read transposed get expanded
// into the workspace, a few experts at a time.
class WeightProducts {
 public:
  struct Workspace {
    TokenTiles tiles;
    void* expanded;
    int experts;
    void* adapter;
  };

  static Workspace lay_out(Arena& arena, const LayerSpec& spec, std::int64_t tokens, int max_rank);

  WeightProducts(const GemmKernel& kernel, const SortedSlots& sorted, const Workspace& workspace,
                 void* stream)
      : kernel_(kernel), sorted_(sorted), workspace_(workspace), stream_(stream) {}

  [[nodiscard]] bool reads_in_place(const WeightMatrices& weights) const;
  [[nodiscard]] bool adds_adapters() const { return kernel_.executor->takes_extensions(); }
  [[nodiscard]] bool takes_derivative(const WeightMatrices& weights) const {
    return kernel_.executor->takes_derivative(kernel_.tactic, layout_for(weights));
  }
  // Writes gradient·weights at `result`, without gaps.
  void multiply(const Rows& gradient, const WeightMatrices& weights, const ProductExtras& extras,
                void* result) const;

 private:
  // As the GEMM reads them.
  [[nodiscard]] WeightLayout layout_for(const WeightMatrices& weights) const;

  const GemmKernel& kernel_;
  SortedSlots sorted_;
  Workspace workspace_;
  void* stream_;
};

}  // namespace moekit::cuda::training
