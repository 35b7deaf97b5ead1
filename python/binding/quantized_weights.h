#pragma once

#include <span>
#include <string_view>

#include "arguments.h"
#include "experts_arguments.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

namespace moekit::python {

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

struct StoredWeights;

// Sets the sizes and the formats of `fields`, whose activation must be set, and returns the weights.
ExpertWeights describe_quantized(const Arguments& arguments, const StoredWeights& stored,
                                 std::span<const Extras> extras, const ExpertsOptions& options,
                                 const TensorView& x, LayerFields& fields);

}  // namespace moekit::python
