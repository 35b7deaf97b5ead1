#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/layouts.h"
#include "cuda/slots.h"
#include "layer/host_device.h"
#include "layer/integer.h"
#include "moekit/activation.h"
#include "moekit/weights.h"

namespace moekit::cuda {

// A tensor of [experts, rows, columns], as kernels read it. Null if it is not given.
struct Strided {
  const void* data = nullptr;
  std::int64_t expert_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  static Strided of(const TensorView& tensor) {
    return {tensor.given() ? tensor.data : nullptr, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
  }
  [[nodiscard]] MOEKIT_HOST_DEVICE std::int64_t index(int expert, std::int64_t row = 0,
                                                      int column = 0) const {
    return expert * expert_stride + row * row_stride + column * column_stride;
  }
};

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
  DType scale_type = DType::fp32;
  bool packed = false;
  Strided scales{};
  Strided zero_points{};
  Strided global_scales{};
  ScaleGrid grid{};

  [[nodiscard]] MOEKIT_HOST_DEVICE float global_scale(int expert) const {
    return global_scales.data == nullptr
               ? 1
               : static_cast<const float*>(global_scales.data)[global_scales.index(expert)];
  }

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
            .bias_type = bias.dtype,
            .scale_type = projection.scales.dtype,
            .packed = projection.packing == Packing::cuda,
            .scales = Strided::of(projection.scales),
            .zero_points = Strided::of(projection.zero_points),
            .global_scales = Strided::of(projection.global_scales),
            .grid = projection.grid};
  }
};

// Which row of a GEMM's input a sorted row reads.
enum class InputRow : std::uint8_t { sorted, token, slot };

// Quantised inputs have a scale for each this many values, or one for the row.
inline constexpr int kInputBlock = 128;
// A kernel may pad a row's scales to a multiple of this, to copy them 16 bytes at a time.
inline constexpr int kScaleRun = 4;

// What training adds to GEMM 1. Both arrays are optional, and of the output's type. They have a row for each
// sorted row: the gate's part, if there is a gate, and then the up projection's.
struct SumTaps {
  // Added to the products, ahead of the routing weight and the bias.
  const void* adapter_terms = nullptr;
  // Receives what the activation reads.
  void* saved = nullptr;
  // In elements; multiples of 16 bytes.
  int up_offset = 0;
  int stride = 0;
  // The activations are wanted as they are, even by a kernel that passes them on quantised.
  bool wants_activations = false;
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
  Format format = Format::bf16;
  int experts = 1;
  int depth = 0;  // inputs
  int width = 0;  // outputs

  const void* input = nullptr;
  std::int64_t input_stride = 0;
  DType input_type = DType::fp32;
  InputRow input_row = InputRow::sorted;
  // Optional: [input rows, input_scales_per_row].
  const float* input_scales = nullptr;
  int input_scales_per_row = 0;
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
  SumTaps taps{};

  [[nodiscard]] MOEKIT_HOST_DEVICE const float* input_scale(std::int64_t row, int column) const {
    return input_scales + row * input_scales_per_row +
           std::min(column / kInputBlock, input_scales_per_row - 1);
  }

  // Whether each aligned 16 weight rows share their scales.
  [[nodiscard]] MOEKIT_HOST_DEVICE bool scales_whole_blocks() const {
    const ScaleGrid& first = matrices_of_half(0).grid;
    return ((first.rows | first.row_offset | up.grid.rows | up.grid.row_offset) & 15) == 0;
  }

  // The longest power of two of inputs within which no weight scale changes.
  [[nodiscard]] MOEKIT_HOST_DEVICE int scale_span() const {
    const int first_end = up.grid.columns - up.grid.column_offset;
    const int ends = first_end >= depth ? ScaleGrid::kWhole : up.grid.columns | first_end;
    return ends & -ends;
  }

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
