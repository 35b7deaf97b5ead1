#include "layer/weight_check.h"

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/input_scale.h"
#include "layer/integer.h"

namespace moekit {
namespace {

constexpr int kWhole = ScaleGrid::kWhole;

std::string block_text(int size) { return size == kWhole ? "kWhole" : std::to_string(size); }

void check_absent(std::string_view name, const TensorView& tensor, Format format) {
  if (tensor.given()) fail("{} weights do not take {}, got {}", name_of(format), name, tensor.shape_text());
}

void check_grid(const ProjectionNames& names, Format format, const ScaleGrid& grid) {
  const auto refuse = [&](std::string_view rule) {
    fail("the grid of {} must have {} for {}, got blocks of {}×{} at offsets {} and {}", names.scales, rule,
         name_of(format), block_text(grid.rows), block_text(grid.columns), grid.row_offset,
         grid.column_offset);
  };
  if (format == Format::fp8 || format == Format::int8 || format == Format::int4) {
    const auto valid = [](int size, int offset) {
      return offset >= 0 && offset < size && size <= kWhole && (size < kWhole || offset == 0);
    };
    if (!valid(grid.rows, grid.row_offset) || !valid(grid.columns, grid.column_offset)) {
      refuse("blocks from 1 to kWhole, and offsets within the first block (0 with kWhole)");
    }
    if (format != Format::fp8 && grid.rows != 1) refuse("blocks of 1 row");
  } else if (const ScaleGrid usual = usual_grid(format); grid != usual) {
    refuse(fmt::format("blocks of {}×{} and no offsets", block_text(usual.rows), block_text(usual.columns)));
  }
}

void check_scales(const ProjectionNames& names, Format format, const Projection& projection,
                  const MatrixShape& shape) {
  const ScaleGrid& grid = projection.grid;
  check_grid(names, format, grid);
  const std::int64_t rows = ceil_div(shape.outputs + grid.row_offset, grid.rows);
  const std::int64_t columns = ceil_div(shape.inputs + grid.column_offset, grid.columns);
  check_shape(names.scales, projection.scales, {shape.experts, rows, columns});
  if (format == Format::int8 || format == Format::int4) {
    check_float(names.scales, projection.scales);
  } else {
    check_type(names.scales, projection.scales, usual_scale_type(format));
  }
  if (format != Format::int4 || !projection.zero_points.given()) return;
  check_shape(names.zero_points, projection.zero_points, {shape.experts, rows, columns});
  check_type(names.zero_points, projection.zero_points, DType::uint8);
}

void check_packed(const ProjectionNames& names, Format format, const TensorView& weight,
                  std::int64_t experts) {
  if (!is_four_bit(format))
    fail("{} is marked as packed, but {} has no packing", names.weight, name_of(format));
  if (weight.rank != 2) {
    fail("{} is packed, so it must be [{}, bytes], got {}", names.weight, experts, weight.shape_text());
  }
  check_rows(names.weight, weight, experts, weight.shape[1]);
}

struct TransformNames {
  std::string_view order;
  std::string_view pre_scale;
  std::string_view scale;
};

void check_transform(const TransformNames& names, const LayerSpec& spec, const InputTransform& transform,
                     int inputs) {
  if (!spec->transforms_inputs && (transform.order.given() || transform.pre_scale.given())) {
    fail("{} was given, but the spec does not set transforms_inputs",
         transform.order.given() ? names.order : names.pre_scale);
  }
  if (transform.order.given()) {
    check_shape(names.order, transform.order, {spec->experts, inputs});
    check_type(names.order, transform.order, DType::int32);
  }
  if (transform.pre_scale.given()) {
    check_shape(names.pre_scale, transform.pre_scale, {spec->experts, inputs});
    check_float(names.pre_scale, transform.pre_scale);
  }
  if (has_static_scale(spec->input_format) != transform.scale.given()) {
    fail("input format {} {} {}", name_of(spec->input_format),
         transform.scale.given() ? "does not take" : "needs", names.scale);
  }
  if (!transform.scale.given()) return;
  check_shape(names.scale, transform.scale, {spec->experts});
  check_type(names.scale, transform.scale, DType::fp32);
}

void check_projection(const ProjectionNames& names, const Projection& projection, const LayerSpec& spec,
                      int outputs, int inputs) {
  check_matrices(names, spec->format, projection, {spec->experts, outputs, inputs});
  if (!projection.bias.given()) return;
  check_shape(names.bias, projection.bias, {spec->experts, outputs});
  check_type(names.bias, projection.bias, spec.io_type());
}

}  // namespace

void check_matrices(const ProjectionNames& names, Format format, const Projection& projection,
                    const MatrixShape& shape) {
  const bool packed = projection.packing != Packing::plain;
  if (packed) {
    check_packed(names, format, projection.weight, shape.experts);
  } else {
    check_shape(names.weight, projection.weight,
                {shape.experts, shape.outputs, stored_columns(format, shape.inputs)});
  }
  check_type(names.weight, projection.weight, storage_type(format));
  if (format != Format::int4) check_absent(names.zero_points, projection.zero_points, format);
  if (format == Format::nvfp4) {
    check_shape(names.global_scales, projection.global_scales, {shape.experts});
    check_type(names.global_scales, projection.global_scales, DType::fp32);
  } else {
    check_absent(names.global_scales, projection.global_scales, format);
  }
  if (!is_quantized(format)) {
    check_absent(names.scales, projection.scales, format);
  } else if (!packed || format == Format::int4) {
    check_scales(names, format, projection, shape);
  } else if (projection.scales.given()) {
    fail("packed {} weights hold their scales, but {} were given too", name_of(format), names.scales);
  }
}

void check_weights(const LayerSpec& spec, const ExpertWeights& weights) {
  if (spec->activation.gated()) {
    check_projection(kGateNames, weights.gate, spec, spec->inter, spec->hidden);
  } else if (weights.gate.weight.given() || weights.gate.bias.given()) {
    fail("activation {} has no gate, but a gate projection was given", spec->activation.name());
  }
  check_projection(kUpNames, weights.up, spec, spec->inter, spec->hidden);
  check_projection(kDownNames, weights.down, spec, spec->hidden, spec->inter);
  check_transform({"gate_up_input.order", "gate_up_input.pre_scale", "gate_up_input.scale"}, spec,
                  weights.gate_up_input, spec->hidden);
  check_transform({"down_input.order", "down_input.pre_scale", "down_input.scale"}, spec, weights.down_input,
                  spec->inter);
}

}  // namespace moekit
