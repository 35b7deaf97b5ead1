#pragma once

#include <cstdint>

#include "layer/projection.h"
#include "support/layer_case.h"

// The tensors that only quantised cases have. Codes and scales are drawn, not made by `quantize`, so that
// every code occurs and neighbouring scales differ by up to 16 times: a wrong index then changes the answer.
namespace moekit::test {

// How to draw the values of a tensor.
struct Draw {
  std::uint64_t seed;
  // Their root mean square, roughly.
  float size;
  bool positive;
};

// What goes with the codes of one tensor of matrices.
struct Scales {
  Tensor blocks, zero_points, globals;

  Scales() = default;
  // Nothing is given unless the case is quantised.
  Scales(const LayerCase& setup, Device device, const MatrixShape& shape, bool transposed);

  // Draws `codes` too, so that the weights that they stand for are as `draw` says.
  void draw_with(Tensor& codes, Format format, const Draw& draw);
  // Makes every weight stand for `value`, which is 0, or ±2 or ±3 times a power of two.
  void fill_with(Tensor& codes, Format format, double value);
};

// The tensors of an InputTransform.
struct Transform {
  Tensor order, pre_scale, scale;

  Transform() = default;
  Transform(const LayerCase& setup, Device device, int width);

  // `draw.size` is that of the inputs.
  void draw(InputFormat format, const Draw& draw);
  [[nodiscard]] InputTransform view(int experts) const;
};

}  // namespace moekit::test
