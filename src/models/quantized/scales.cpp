#include "models/quantized/scales.h"

#include <fmt/core.h>

#include <cmath>

#include "layer/codecs.h"
#include "layer/integer.h"

namespace moekit::models {
namespace {

float scale_at(const TensorView& table, std::int64_t row, std::int64_t column) {
  if (table.dtype == DType::e8m0) return E8M0::decode(entry<std::uint8_t>(table, row, column));
  if (table.dtype == DType::fp8_e4m3) return E4M3::decode(entry<std::uint8_t>(table, row, column));
  return float_entry(table, row, column);
}

}  // namespace

bool is_e8m0(const StoredTensor& tensor) { return tensor.type == "F8_E8M0" || tensor.type == "U8"; }

void require_finite(const StoredTensor& tensor, const TensorView& table) {
  for (std::int64_t row = 0; row < table.shape[1]; ++row) {
    for (std::int64_t column = 0; column < table.shape[2]; ++column) {
      const float scale = scale_at(table, row, column);
      if (!std::isfinite(scale)) tensor.refuse(fmt::format("holds the scale {}", scale));
    }
  }
}

TensorView read_scales(StoredMatrix& stored, const StoredTensor& tensor, const ScaleGrid& grid) {
  const DType type =
      is_e8m0(tensor) ? DType::e8m0 : (tensor.type == "F8_E4M3" ? DType::fp8_e4m3 : tensor.float_type());
  const TensorView scales = stored.table(tensor, type, ceil_div(stored.outputs(), grid.rows),
                                         ceil_div(stored.inputs(), grid.columns));
  require_finite(tensor, scales);
  return scales;
}

TensorView to_fp32(StoredMatrix& stored, const TensorView& scales) {
  return stored.make<float>(DType::fp32, scales.shape[1], scales.shape[2],
                            [&](auto row, auto column) { return scale_at(scales, row, column); });
}

float read_factor(StoredMatrix& stored, StoredMatrix::Names factors, std::string_view divisor) {
  const bool divides = stored.find({divisor}) != nullptr ||
                       (stored.find({"weight_packed"}) != nullptr && !stored.find(factors));
  const StoredTensor& tensor = divides ? stored.at({divisor}) : stored.at(factors);
  const float value = float_entry(stored.table(tensor, tensor.float_type(), 1, 1), 0, 0);
  const float factor = divides ? 1 / value : value;
  if (!std::isfinite(value) || !std::isfinite(factor) || factor < 0) {
    tensor.refuse(fmt::format("holds the scale {}", value));
  }
  return factor;
}

TensorView single_scale(StoredMatrix& stored, float scale) {
  return {stored.make<float>(DType::fp32, 1, 1, [&](auto, auto) { return scale; }).data, DType::fp32, {1}};
}

}  // namespace moekit::models
