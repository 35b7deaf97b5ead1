#include "moekit/quantize.h"

#include "cpu/quantize.h"
#include "cuda/quantize.h"
#include "layer/check.h"
#include "layer/fail.h"
#include "layer/weight_check.h"
#include "plan/devices.h"

namespace moekit {
namespace {

constexpr int kGroupStep = 32;

bool is_integer(Format format) { return format == Format::int8 || format == Format::int4; }

MatrixShape checked_shape(Format format, const TensorLayout& weight) {
  if (!is_quantized(format)) fail("the format must be a quantised one, got {}", name_of(format));
  if (weight.rank != 3) fail("the weight must be [experts, out, in], got {}", weight.shape_text());
  check_float("the weight", {nullptr, weight});
  check_range("the weight's experts", weight.shape[0], 0, kMaxExperts);
  // Gate and up may be in one tensor.
  check_range("the weight's outputs", weight.shape[1], 1, 2 * kMaxWidth);
  check_range("the weight's inputs", weight.shape[2], 1, kMaxWidth);
  return {weight.shape[0], weight.shape[1], weight.shape[2]};
}

ScaleGrid grid_for(Format format, const QuantizeOptions& options) {
  if (options.zero_points && format != Format::int4) {
    fail("zero_points is for int4 only, got {}", name_of(format));
  }
  const int group = options.group_size;
  if (group == 0) return usual_grid(format);
  if (!is_integer(format)) fail("group_size is for int8 and int4 only, got {}", name_of(format));
  if (group < 0 || group > ScaleGrid::kWhole || group % kGroupStep != 0) {
    fail("group_size must be a multiple of {} up to {}, got {}", kGroupStep, ScaleGrid::kWhole, group);
  }
  return {.rows = 1, .columns = group};
}

void check_result(Format format, const TensorView& weight, const QuantizedTensors& result) {
  check_matrices(kLoneNames, format, result.projection(), checked_shape(format, weight));
  const ScaleGrid usual = grid_for(format, {.group_size = is_integer(format) ? result.grid.columns : 0});
  if (result.grid != usual) {
    fail("quantize writes {} in blocks of {}×{} with no offsets, got {}×{} at offsets {} and {}",
         name_of(format), usual.rows, usual.columns, result.grid.rows, result.grid.columns,
         result.grid.row_offset, result.grid.column_offset);
  }
  check_type(kLoneNames.scales, result.scales, usual_scale_type(format));
  if (result.weight.shape[2] > 1 && result.weight.strides[2] != 1) {
    fail("the inputs of {} must be adjacent, got a stride of {}", kLoneNames.weight,
         result.weight.strides[2]);
  }
}

std::optional<std::int64_t> run([[maybe_unused]] Device device, const quantizer::Job& job,
                                const Execution& execution) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::quantize(device.index, job, execution.stream);
#endif
  return cpu::quantize(job, execution);
}

}  // namespace

QuantizedTensors quantized_layout(Format format, const TensorLayout& weight, const QuantizeOptions& options) {
  const auto [experts, outputs, inputs] = checked_shape(format, weight);
  QuantizedTensors tensors{.grid = grid_for(format, options)};
  const std::int64_t rows = ceil_div(outputs, tensors.grid.rows);
  const std::int64_t columns = ceil_div(inputs, tensors.grid.columns);
  tensors.weight = {nullptr, storage_type(format), {experts, outputs, stored_columns(format, inputs)}};
  tensors.scales = {nullptr, usual_scale_type(format), {experts, rows, columns}};
  if (options.zero_points) tensors.zero_points = {nullptr, DType::uint8, {experts, rows, columns}};
  if (format == Format::nvfp4) tensors.global_scales = {nullptr, DType::fp32, {experts}};
  return tensors;
}

void quantize(Device device, Format format, const TensorView& weight, const QuantizedTensors& result,
              const Execution& execution) {
  require_available(device);
  check_result(format, weight, result);
  check_shape("the weight", weight, {weight.shape[0], weight.shape[1], weight.shape[2]});
  if (weight.elements() == 0) return;
  if (const auto expert = run(device, {format, weight, result}, execution)) {
    fail("the weight must be finite to be quantised, got a NaN or an infinity{}",
         weight.shape[0] > 1 ? fmt::format(" in expert {}", *expert) : "");
  }
}

void dequantize(Device device, Format format, const Projection& quantized, const MutableTensorView& weight,
                const Execution& execution) {
  require_available(device);
  const MatrixShape shape = checked_shape(format, weight);
  check_shape("the weight", weight, {shape.experts, shape.outputs, shape.inputs});
  if (quantized.packing != Packing::plain) fail("dequantize reads Packing::plain only, got packed weights");
  check_matrices(kLoneNames, format, quantized, shape);
  if (weight.elements() == 0) return;
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) {
    return cuda::dequantize(device.index, format, quantized, weight, execution.stream);
  }
#endif
  cpu::dequantize(format, quantized, weight, execution);
}

}  // namespace moekit
