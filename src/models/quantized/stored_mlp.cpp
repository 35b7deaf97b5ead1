#include "models/quantized/stored_mlp.h"

#include <fmt/core.h>

#include <tuple>

#include "layer/scalar.h"
#include "models/quantized/scales.h"

namespace moekit::models {
namespace {

Matrix read_plain(StoredMatrix& stored, const Scheme& /*scheme*/) {
  const DType type = stored.values().float_type();
  return {format_of(type), {stored.table(stored.values(), type, stored.outputs(), stored.inputs())}};
}

}  // namespace

bool MatrixReader::is_quantized(const MatrixPlace& place) const {
  return quantization_ != nullptr && open(place).is_quantized();
}

bool MatrixReader::is_quantized(const StoredMlp& mlp) const {
  return std::ranges::any_of(mlp.experts, [&](const std::vector<MatrixPlace>& places) {
    return std::ranges::any_of(places, [&](const MatrixPlace& place) { return is_quantized(place); });
  });
}

void MatrixReader::require_known_scheme(const MatrixPlace& place) const {
  if (quantization_ != nullptr) std::ignore = quantization_->scheme_of(open(place).module());
}

Scheme MatrixReader::scheme_of(const MatrixPlace& place) const {
  const StoredMatrix stored = open(place);
  if (!is_quantized(place)) return {.read = read_plain, .format = format_of(stored.values().float_type())};
  if (const std::optional<Scheme> scheme = quantization_->scheme_of(stored.module())) return *scheme;
  stored.values().refuse(fmt::format("is {}, but the config has no scheme for it", stored.values().type));
}

TensorView read_bias(StoredMatrix& stored, bool expected, DType type) {
  const StoredTensor* const tensor = expected ? &stored.at({"bias"}) : stored.find({"bias"});
  if (tensor == nullptr) return {};
  const int outputs = stored.outputs();
  const TensorView source = stored.table_as_stored(*tensor, tensor->float_type(), 1, outputs);
  // Room for any float type.
  void* const bias =
      const_cast<void*>(stored.make<float>(type, 1, outputs, [](auto, auto) { return 0; }).data);
  for (int output = 0; output < outputs; ++output) {
    const float value = float_entry(source, 0, output);
    if (!expected && value != 0) tensor->refuse("should not exist according to config.json");
    store_float(bias, type, output, value);
  }
  return expected ? TensorView(bias, type, {1, outputs}) : TensorView();
}

std::vector<float> read_pre_scale(StoredMatrix& stored, const std::vector<std::int32_t>& order) {
  const StoredTensor* const tensor = stored.find({"pre_quant_scale"});
  if (tensor == nullptr) return {};
  const TensorView table = stored.table_as_stored(*tensor, tensor->float_type(), 1, stored.inputs());
  require_finite(*tensor, table);
  std::vector<float> scales(stored.inputs());
  for (int column = 0; column < stored.inputs(); ++column) {
    scales[column] = float_entry(table, 0, order.empty() ? column : order[column]);
  }
  return scales;
}

ExpertWeights arrange(const StoredMlp& mlp, const std::vector<Projection>& projections) {
  if (mlp.fused) return ExpertWeights::fused(projections.front(), projections.back(), *mlp.fused);
  if (projections.size() == 2) return {.up = projections.front(), .down = projections.back()};
  return {.gate = projections.at(0), .up = projections.at(1), .down = projections.at(2)};
}

}  // namespace moekit::models
