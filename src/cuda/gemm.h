#pragma once

#include <cstdint>

#include "cuda/layouts.h"
#include "cuda/slots.h"
#include "layer/host_device.h"
#include "layer/integer.h"
#include "moekit/activation.h"
#include "moekit/weights.h"

namespace moekit::cuda {

// A Projection, as kernels read it. Strides count elements.
struct Matrices {
  const void* weight = nullptr;
  std::int64_t expert_stride = 0;
  std::int64_t output_stride = 0;
  std::int64_t input_stride = 0;
  const void* bias = nullptr;
  std::int64_t bias_expert_stride = 0;
  std::int64_t bias_stride = 0;
  DType weight_type = DType::fp32;
  DType bias_type = DType::fp32;

  static Matrices of(const Projection& projection) {
    const TensorView& weight = projection.weight;
    const TensorView& bias = projection.bias;
    return {.weight = weight.data,
            .expert_stride = weight.strides[0],
            .output_stride = weight.strides[1],
            .input_stride = weight.strides[2],
            .bias = bias.given() ? bias.data : nullptr,
            .bias_expert_stride = bias.strides[0],
            .bias_stride = bias.strides[1],
            .weight_type = weight.dtype,
            .bias_type = bias.dtype};
  }
};

// One grouped product: each sorted row is multiplied by its expert's weights, then activated.
//
// Every kernel splits its tile of weight rows into two halves. With a gate, those are the same outputs of
// `gate` and of `up`. Otherwise they are consecutive outputs of `up`.
struct Gemm {
  Matrices gate{};
  Matrices up{};
  Activation activation{.kind = Activation::Kind::identity};
  WeightLayout layout = WeightLayout::irregular;
  int experts = 1;
  int depth = 0;  // inputs
  int width = 0;  // outputs

  const void* input = nullptr;
  std::int64_t input_stride = 0;
  DType input_type = DType::fp32;
  // A row's input is that of its slot's token, not the row of the same number.
  bool gathers = false;
  // A row's sums are multiplied by its slot's routing weight.
  bool weighs = false;
  // A row is written at its slot's number, not its own.
  bool scatters = false;

  void* output = nullptr;
  std::int64_t output_stride = 0;
  DType output_type = DType::fp32;
  // Optional; of the output's type.
  const void* addend = nullptr;
  std::int64_t addend_stride = 0;

  // The outputs that a tile of `weight_rows` rows yields, and how many such tiles cover the width.
  [[nodiscard]] MOEKIT_HOST_DEVICE int outputs_per_tile(int weight_rows) const {
    return activation.gated() ? weight_rows / 2 : weight_rows;
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE int weight_tiles(int weight_rows) const {
    return ceil_div(width, outputs_per_tile(weight_rows));
  }
  // Whether the two halves come from different matrices. Paired columns load as one of twice the width.
  [[nodiscard]] MOEKIT_HOST_DEVICE bool loads_two_matrices() const {
    return activation.gated() && layout != WeightLayout::paired_columns;
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE int loaded_rows() const {
    return layout == WeightLayout::paired_columns ? 2 * width : width;
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE const Matrices& matrices_of_half(int half) const {
    return activation.gated() && (half == 0 || layout == WeightLayout::paired_columns) ? gate : up;
  }
  // The first matrix row that a half of the `index`-th tile loads.
  [[nodiscard]] MOEKIT_HOST_DEVICE int first_row_of_half(int index, int half, int half_rows) const {
    return (loads_two_matrices() ? index : 2 * index + half) * half_rows;
  }
};

}  // namespace moekit::cuda
