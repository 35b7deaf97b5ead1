#include "models/quantized/expand.h"

#include <fmt/core.h>

#include <cmath>

#include "layer/scalar.h"
#include "models/quantized/integers.h"
#include "moekit/quantize.h"

namespace moekit::models {
namespace {

// Writes [outputs, inputs] to `target`.
void expand_matrix(StoredMatrix& stored, const Scheme& scheme, const Matrix& matrix, DType type,
                   void* target) {
  const std::int64_t inputs = stored.inputs();
  TensorView values = matrix.projection.weight;
  std::vector<float> decoded;
  if (is_quantized(matrix.format)) {
    decoded.resize(stored.outputs() * inputs);
    const MutableTensorView view(decoded.data(), DType::fp32, {1, stored.outputs(), inputs});
    dequantize(Device::cpu(), matrix.format, matrix.projection, view);
    values = view;
  }
  const std::vector<std::int32_t> order = read_input_order(stored, scheme);
  const std::vector<float> pre_scale = read_pre_scale(stored, order);
  for (std::int64_t output = 0; output < stored.outputs(); ++output) {
    for (std::int64_t column = 0; column < inputs; ++column) {
      const float value = float_entry(values, output, column) * (pre_scale.empty() ? 1 : pre_scale[column]);
      const std::int64_t index = output * inputs + (order.empty() ? column : order[column]);
      store_float(target, type, index, value);
      if (std::isfinite(value) && !std::isfinite(load_float(target, type, index))) {
        stored.values().refuse(fmt::format("holds {}, which is too large for {}", value, name_of(type)));
      }
    }
  }
}

}  // namespace

Expanded expand(const MatrixReader& reader, std::span<const MatrixPlace> places, Biases biases, DType type,
                TensorLoader& loader) {
  const std::int64_t count = std::ssize(places);
  const std::int64_t outputs = places.front().outputs;
  const std::int64_t inputs = places.front().inputs;
  const std::size_t bias_bytes = outputs * size_of(type);
  const bool biased = biases == Biases::present;
  Buffer* weights = nullptr;
  Buffer* bias_rows = nullptr;
  Expanded expanded{};
  for (std::int64_t index = 0; index < count; ++index) {
    StoredMatrix stored = reader.open(places[index]);
    const Scheme scheme = reader.scheme_of(places[index]);
    const Matrix matrix = scheme.read(stored, scheme);
    // Only now have the config's sizes been checked against a tensor.
    if (index == 0) {
      expanded.stored = matrix.format;
      weights = &loader.allocate(count * bias_bytes * inputs);
      if (biased) bias_rows = &loader.allocate(count * bias_bytes);
    }
    std::vector<std::byte> values(bias_bytes * inputs);
    expand_matrix(stored, scheme, matrix, type, values.data());
    weights->upload(values.data(), values.size(), index * values.size());
    if (biases == Biases::ignored) continue;
    const TensorView bias = read_bias(stored, biased, type);
    if (biased) bias_rows->upload(bias.data, bias_bytes, index * bias_bytes);
  }
  expanded.projection.weight = {weights->data(), type, {count, outputs, inputs}};
  if (biased) expanded.projection.bias = {bias_rows->data(), type, {count, outputs}};
  return expanded;
}

ExpertWeights expand(const MatrixReader& reader, const StoredMlp& mlp, DType type, TensorLoader& loader) {
  std::vector<Projection> projections;
  for (std::size_t matrix = 0; matrix < mlp.experts.front().size(); ++matrix) {
    std::vector<MatrixPlace> places;
    for (const std::vector<MatrixPlace>& expert : mlp.experts) places.push_back(expert[matrix]);
    projections.push_back(
        expand(reader, places, mlp.biases ? Biases::present : Biases::absent, type, loader).projection);
  }
  return arrange(mlp, projections);
}

}  // namespace moekit::models
