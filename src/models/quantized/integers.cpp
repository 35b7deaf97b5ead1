#include "models/quantized/integers.h"

#include <fmt/core.h>

#include <numeric>

#include "layer/scalar.h"
#include "models/quantized/scales.h"

namespace moekit::models {

Format integer_format(const JsonField& bits, std::string_view method) {
  const int width = bits.integer(1, 64);
  if (width != 4 && width != 8) {
    refuse_scheme(bits, fmt::format("{}-bit {}", width, method), "integers must have 4 or 8 bits");
  }
  return width == 4 ? Format::int4 : Format::int8;
}

std::vector<std::int32_t> read_input_order(StoredMatrix& stored, const Scheme& scheme) {
  const StoredTensor* const tensor = stored.find({"g_idx", "weight_g_idx"});
  if (tensor == nullptr) return {};
  const TensorView table = stored.table_as_stored(*tensor, tensor->integer_type(), 1, stored.inputs());
  const auto group_of = [&](std::int32_t input) { return load_integer(table.data, table.dtype, input); };
  std::vector<std::int32_t> order(stored.inputs());
  std::iota(order.begin(), order.end(), 0);
  // compressed-tensors fills an unused one with -1.
  if (std::ranges::all_of(order, [&](std::int32_t input) { return group_of(input) == -1; })) return {};
  std::ranges::stable_sort(order, {}, group_of);
  for (int column = 0; column < stored.inputs(); ++column) {
    if (group_of(order[column]) == column / scheme.grid.columns) continue;
    tensor->refuse(
        fmt::format("must number the groups from 0, and give each {} inputs according to the config",
                    std::min(scheme.grid.columns, stored.inputs())));
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

TensorView needed_zero_points(const StoredTensor& tensor, const TensorView& zero_points,
                              const Scheme& scheme) {
  if (scheme.zero_points && scheme.format == Format::int4) return zero_points;
  const int middle = 1 << (bits_of(scheme) - 1);
  const std::span codes(static_cast<const std::uint8_t*>(zero_points.data), zero_points.elements());
  const auto other = std::ranges::find_if(codes, [&](int code) { return code != middle; });
  if (other == codes.end()) return {};
  tensor.refuse(fmt::format("gives the zero point {} in place of {}, but {}", *other, middle,
                            scheme.zero_points ? "8-bit weights can only be symmetric"
                                               : "the config says that the weights are symmetric"));
}

TensorView read_group_scales(StoredMatrix& stored, const Scheme& scheme) {
  const StoredTensor& tensor = stored.scales();
  require_type(tensor, {"F32", "F16", "BF16"});
  if (scheme.grid.columns != ScaleGrid::kWhole || stored.share_of(tensor) != 1) {
    return read_scales(stored, tensor, scheme.grid);
  }
  const float scale = float_entry(read_scales(stored, tensor, {ScaleGrid::kWhole, ScaleGrid::kWhole}), 0, 0);
  return stored.make<float>(DType::fp32, stored.outputs(), 1, [&](auto, auto) { return scale; });
}

TensorView read_turned_scales(StoredMatrix& stored, const Scheme& scheme) {
  const StoredTensor& tensor = stored.at({"scales"});
  const TensorView scales = stored.table_as_stored(
      tensor, tensor.float_type(), ceil_div(stored.inputs(), scheme.grid.columns), stored.outputs());
  require_finite(tensor, scales);
  return scales.transposed(1, 2);
}

TensorView read_weight_zero_points(StoredMatrix& stored, const Scheme& scheme) {
  const StoredTensor* const tensor =
      scheme.zero_points ? &stored.at({"weight_zero_point"}) : stored.find({"weight_zero_point"});
  if (tensor == nullptr) return {};
  require_type(*tensor, {"I32", "I8"});
  const int bits = bits_of(scheme);
  const int groups = ceil_div(stored.inputs(), scheme.grid.columns);
  const bool packed = tensor->type == "I32";
  const bool single = !packed && groups == 1 && stored.share_of(*tensor) == 1;
  const TensorView table =
      packed ? stored.table(*tensor, DType::int32, ceil_div(stored.outputs() * bits, 32), groups)
             : stored.table(*tensor, DType::int8, single ? 1 : stored.outputs(), groups);
  const auto code = [&](std::int64_t output, std::int64_t group) -> unsigned {
    if (!packed) return entry<std::int8_t>(table, single ? 0 : output, group) + (1 << (bits - 1));
    return field_of([&](auto word) { return entry<std::uint32_t>(table, word, group); }, output, bits);
  };
  return needed_zero_points(*tensor, stored.make<std::uint8_t>(DType::uint8, stored.outputs(), groups, code),
                            scheme);
}

Matrix read_signed_bytes(StoredMatrix& stored, const Scheme& scheme) {
  const StoredTensor& tensor = stored.values();
  require_type(tensor, {"I8"});
  const TensorView values = stored.table(tensor, DType::int8, stored.outputs(), stored.inputs());
  const int middle = 1 << (bits_of(scheme) - 1);
  const auto code = [&](std::int64_t output, std::int64_t input) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are signed numbers.
    const int value = entry<std::int8_t>(values, output, input);
    if (value < -middle || value >= middle)
      tensor.refuse(fmt::format("holds {}, which needs over 4 bits", value));
    return static_cast<unsigned>(value + middle);
  };
  const bool as_stored = scheme.format == Format::int8 && read_input_order(stored, scheme).empty();
  return {scheme.format,
          {.weight = as_stored ? values : repack(stored, scheme, code),
           .scales = read_group_scales(stored, scheme),
           .grid = scheme.grid,
           .zero_points = read_weight_zero_points(stored, scheme)}};
}

}  // namespace moekit::models
