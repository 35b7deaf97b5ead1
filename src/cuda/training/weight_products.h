#pragma once

#include <array>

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

// Takes gradients back through the layer's weights. Those that the kernel cannot read transposed get expanded
// into the workspace, a few experts at a time.
class WeightProducts {
 public:
  struct Workspace {
    TokenTiles tiles;
    void* expanded;
    int experts;
  };

  static Workspace lay_out(Arena& arena, const LayerSpec& spec, std::int64_t tokens);

  WeightProducts(const GemmKernel& kernel, const SortedSlots& sorted, const Workspace& workspace,
                 void* stream)
      : kernel_(kernel), sorted_(sorted), workspace_(workspace), stream_(stream) {}

  [[nodiscard]] bool reads_in_place(const WeightMatrices& weights) const;
  // Writes gradient·weights at `result`, without gaps.
  void multiply(const Rows& gradient, const WeightMatrices& weights, void* result) const;

 private:
  void multiply_plain(const Rows& gradient, const TensorView& matrices, const TokenTiles& tiles,
                      void* result) const;

  const GemmKernel& kernel_;
  SortedSlots sorted_;
  Workspace workspace_;
  void* stream_;
};

}  // namespace moekit::cuda::training
