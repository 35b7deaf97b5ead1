#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "arguments.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

namespace moekit::python {

// A QuantizedWeight's outputs, inputs, the four fields of its ScaleGrid, and 1 if it is packed.
inline constexpr int kLayoutSize = 7;

// A QuantizedWeight, which has no bias.
struct QuantizedMatrices {
  Format format{};
  int outputs = 0;
  int inputs = 0;
  Projection projection{};

  QuantizedMatrices() = default;
  // `extras` are the scales, the zero points and the global scales.
  QuantizedMatrices(const Arguments& arguments, std::string_view name, Format weight_format,
                    std::span<const int, kLayoutSize> layout, const TensorView& values,
                    std::span<const Array, 3> extras);
};

// What a call of `fused_experts` with quantised weights brings, beyond the values and the biases.
struct QuantizedArguments {
  Format format;
  InputFormat input_format;
  // Of w_gate_up (or the gate alone), of the up projection and of w_down.
  std::array<int, 3 * kLayoutSize> layouts;
  // The extras of those three, then the order, pre-scale and scale of each GEMM's input.
  std::array<Array, 15> tensors;
};

struct StoredWeights;

// Sets the sizes and the formats of `fields`, whose activation must be set, and returns the weights.
ExpertWeights describe_quantized(const Arguments& arguments, const StoredWeights& stored,
                                 const QuantizedArguments& quantized, const TensorView& x,
                                 LayerFields& fields);

}  // namespace moekit::python
