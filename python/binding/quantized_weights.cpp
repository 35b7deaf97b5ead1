#include "quantized_weights.h"

#include "layer/check.h"
#include "layer/projection.h"
#include "packed.h"
#include "stored_weights.h"

namespace moekit::python {
namespace {

// A tensor for one expert serves them all. Its stride of 0 tells the kernels so.
TensorView for_each_expert(TensorView tensor, int experts) {
  if (tensor.given() && tensor.shape[0] == 1) {
    tensor.shape[0] = experts;
    tensor.strides[0] = 0;
  }
  return tensor;
}

InputTransform transform_of(const Arguments& arguments, std::string_view name,
                            std::span<const Array, 3> arrays, int experts) {
  const auto view = [&](int index) { return for_each_expert(arguments.view(name, arrays[index]), experts); };
  return {.order = view(0), .pre_scale = view(1), .scale = view(2)};
}

void check_size(std::string_view name, const QuantizedMatrices& matrices, int experts, int outputs,
                int inputs) {
  const std::int64_t held = matrices.projection.weight.shape[0];
  if (held == experts && matrices.outputs == outputs && matrices.inputs == inputs) return;
  fail("{} must be [{}, {}, {}], got [{}, {}, {}]", name, experts, outputs, inputs, held, matrices.outputs,
       matrices.inputs);
}

// Gives gate and up their halves of the bias that the gate holds.
void split_bias(ExpertWeights& weights, const LayerFields& fields, GateUpOrder order) {
  const TensorView both = weights.gate.bias;
  check_shape("b_gate_up", both, {fields.experts, 2 * fields.inter});
  const int step = order == GateUpOrder::interleaved ? 2 : 1;
  weights.gate.bias = both.slice(1, 0, fields.inter, step);
  weights.up.bias = both.slice(1, step == 2 ? 1 : fields.inter, fields.inter, step);
}

}  // namespace

QuantizedMatrices::QuantizedMatrices(const Arguments& arguments, std::string_view name, Format weight_format,
                                     std::span<const int, kLayoutSize> layout, const TensorView& values,
                                     std::span<const Array, 3> extras)
    : format(weight_format),
      outputs(layout[0]),
      inputs(layout[1]),
      projection{.weight = values,
                 .scales = arguments.view(name, extras[0]),
                 .grid = {layout[2], layout[3], layout[4], layout[5]},
                 .zero_points = arguments.view(name, extras[1]),
                 .global_scales = arguments.view(name, extras[2]),
                 .packing = layout[6] != 0 ? Packing::cuda : Packing::plain} {
  // Python holds E8M0 as bytes, as checkpoints do.
  if (usual_scale_type(format) == DType::e8m0 && projection.scales.dtype == DType::uint8) {
    projection.scales.dtype = DType::e8m0;
  }
}

ExpertWeights describe_quantized(const Arguments& arguments, const StoredWeights& stored,
                                 std::span<const Extras> extras, const ExpertsOptions& options,
                                 const TensorView& x, LayerFields& fields) {
  fields.format = parse_format(options.format.value());
  fields.input_format = parse_input_format(options.input_format.value_or("plain"));
  const auto matrices = [&](Part part, std::string_view name, const Projection& given) {
    QuantizedMatrices result(arguments, name, fields.format, options.layouts[part], given.weight,
                             extras[part]);
    result.projection.bias = given.bias;
    return result;
  };
  const QuantizedMatrices first = matrices(kGateUp, "w_gate_up", stored.gate_up);
  const QuantizedMatrices up = matrices(kUp, "w_gate_up[1]", stored.up);
  const QuantizedMatrices down = matrices(kDown, "w_down", stored.down);

  if (stored.transposed) fail("quantised weights are never transposed; pass that option to quantize alone");
  check_float("x", x);
  check_range("the number of experts in w_down", stored.down.weight.shape[0], 1, kMaxExperts);
  check_range("the width of x", x.shape[1], 1, kMaxWidth);
  fields.io_type = x.dtype;
  fields.experts = static_cast<int>(stored.down.weight.shape[0]);
  fields.hidden = static_cast<int>(x.shape[1]);
  fields.inter = down.inputs;
  if (down.outputs != fields.hidden)
    fail("x must be [..., {}] for w_down, got {}", down.outputs, x.shape_text());

  const bool separate = stored.up.weight.given();
  const bool fused = stored.holds_both_halves(fields.activation);
  const bool fused_bias = fused || (separate && !stored.up.bias.given());
  if (stored.order == GateUpOrder::interleaved && !fused_bias) {
    fail("interleaved needs a w_gate_up or a b_gate_up that holds both the gate and the up projection");
  }
  check_size(separate ? "w_gate_up[0]" : "w_gate_up", first, fields.experts, (fused ? 2 : 1) * fields.inter,
             fields.hidden);
  ExpertWeights weights{.up = first.projection, .down = down.projection};
  if (separate) {
    check_size("w_gate_up[1]", up, fields.experts, fields.inter, fields.hidden);
    weights = {.gate = first.projection, .up = up.projection, .down = down.projection};
    if (fused_bias && weights.gate.bias.given()) split_bias(weights, fields, stored.order);
  } else if (fused) {
    weights = first.projection.packing == Packing::plain
                  ? ExpertWeights::fused(first.projection, down.projection, stored.order)
                  : split_packed(first.projection, down.projection, fields.inter, stored.order);
  }

  weights.gate_up_input = transform_of(arguments, "gate_up_input", extras[kGateUpInput], fields.experts);
  weights.down_input = transform_of(arguments, "down_input", extras[kDownInput], fields.experts);
  for (const InputTransform* transform : {&weights.gate_up_input, &weights.down_input}) {
    fields.transforms_inputs |= transform->order.given() || transform->pre_scale.given();
  }
  return weights;
}

}  // namespace moekit::python
