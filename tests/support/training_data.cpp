#include "support/training_data.h"

#include <fmt/core.h>

#include <cmath>

#include "bench/random.h"
#include "layer/reference.h"

namespace moekit::test {
namespace {

template <typename Data>
auto tensors_of(Data& data) {
  auto& layer = data.layer;
  return std::vector{&layer.x,        &layer.topk_weights, &layer.gate,    &layer.up,
                     &layer.down,     &layer.gate_bias,    &layer.up_bias, &layer.down_bias,
                     &data.gate_up_a, &data.gate_up_b,     &data.down_a,   &data.down_b,
                     &data.y_gradient};
}

}  // namespace

std::string TrainingCase::describe() const {
  std::string text = call.describe();
  if (gate_up_rank + down_rank > 0) text += fmt::format(", ranks {} and {}", gate_up_rank, down_rank);
  if (experts_last) text += ", B with experts last";
  for (int part = 0; part < kParts && !wanted.all(); ++part) {
    if (wanted[part]) text += fmt::format(", wants {}", kPartNames[part]);
  }
  return text;
}

TrainingData::TrainingData(const TrainingCase& training_case, Device device)
    : setup(training_case), layer(setup.call, device) {
  const LayerCase& call = setup.call;
  const std::int64_t experts = call.layer.experts;
  const auto tensor = [&](const std::vector<std::int64_t>& shape, Spacing spacing) {
    return Tensor(device, layer.spec().io_type(), shape, spacing, call.fence);
  };
  const auto allocate = [&](Tensor& a, Tensor& b, int rank, int outputs, int inputs) {
    if (rank == 0) return;
    a = tensor({experts, rank, inputs}, call.weight_spacing);
    b = setup.experts_last ? tensor({outputs, rank, experts}, call.weight_spacing)
                           : tensor({experts, outputs, rank}, call.weight_spacing);
  };
  const int halves = call.layer.activation.gated() ? 2 : 1;
  allocate(gate_up_a, gate_up_b, setup.gate_up_rank, halves * call.layer.inter, call.layer.hidden);
  allocate(down_a, down_b, setup.down_rank, call.layer.hidden, call.layer.inter);
  y_gradient = tensor({call.tokens, call.layer.hidden}, call.batch_spacing);
}

TrainingData TrainingData::drawn(const TrainingCase& training_case) {
  TrainingData data(training_case, Device::cpu());
  data.layer.draw();
  const LayerCase& call = training_case.call;
  std::uint64_t stream = 1000;
  const auto fill = [&](Tensor& tensor, double size, int terms) {
    if (tensor.view.elements() == 0) return;
    bench::fill_normal(Device::cpu(), tensor.view, bench::derive_seed(call.seed, stream++),
                       static_cast<float>(size / std::sqrt(terms)));
  };
  // Each adapter's term is about half as large as its projection's own.
  fill(data.gate_up_a, 1 / kGateUpScale, call.layer.hidden);
  fill(data.gate_up_b, call.spread / 2, training_case.gate_up_rank);
  fill(data.down_a, 1 / (kDownScale * call.spread * call.spread), call.layer.inter);
  fill(data.down_b, 0.5, training_case.down_rank);
  fill(data.y_gradient, 1, 1);
  // Sums of a few terms can cancel to nearly nothing, and then no relative error is bounded.
  if (call.layer.hidden < 8 || call.layer.inter < 16) {
    std::vector<double> values = data.y_gradient.values();
    for (double& value : values) value = (std::abs(value) + 1) / 2;
    data.y_gradient.assign(values);
  }
  return data;
}

TrainingData TrainingData::copy_on(Device device) const {
  TrainingData copy(setup, device);
  copy.layer.copy_inputs_from(layer);
  const std::vector<const Tensor*> sources = tensors();
  auto source = sources.begin();
  for (Tensor* tensor : copy.tensors()) tensor->memory.copy_from((*source++)->memory);
  return copy;
}

Adapters TrainingData::adapters() const {
  const auto upright = [&](const TensorView& b) {
    return setup.experts_last ? b.transposed(0, 2).transposed(1, 2) : b;
  };
  Adapters all{.gate_up_a = gate_up_a.view,
               .up_b = upright(gate_up_b.view),
               .gate_up_scale = kGateUpScale,
               .down_a = down_a.view,
               .down_b = upright(down_b.view),
               .down_scale = kDownScale};
  if (!setup.call.layer.activation.gated() || !all.up_b.given()) return all;
  const ExpertWeights halves = ExpertWeights::fused(
      {all.up_b}, {}, setup.call.layout.interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first);
  all.gate_b = halves.gate.weight;
  all.up_b = halves.up.weight;
  return all;
}

BackwardBatch TrainingData::backward_batch(const void* saved) const {
  return {layer.x.view, layer.topk_ids.view, layer.topk_weights.view, y_gradient.view, saved};
}

PerPart<TensorView> TrainingData::parts() const {
  const ExpertWeights weights = layer.unpacked_weights();
  const Adapters lora = adapters();
  return {layer.x.view,        layer.topk_weights.view,
          weights.gate.weight, weights.up.weight,
          weights.down.weight, weights.gate.bias,
          weights.up.bias,     weights.down.bias,
          lora.gate_up_a,      lora.gate_b,
          lora.up_b,           lora.down_a,
          lora.down_b};
}

PerPart<MutableTensorView> TrainingData::wanted_parts() {
  const PerPart<TensorView> all = parts();
  PerPart<MutableTensorView> wanted{};
  for (int part = 0; part < kParts; ++part) {
    if (setup.wanted[part] && is_float(all[part].dtype))
      wanted[part] = {const_cast<void*>(all[part].data), all[part]};
  }
  return wanted;
}

Gradients TrainingData::as_gradients() {
  const PerPart<MutableTensorView> to = wanted_parts();
  return {.x = to[kX],
          .topk_weights = to[kTopkWeights],
          .gate = {to[kGate], to[kGateBias]},
          .up = {to[kUp], to[kUpBias]},
          .down = {to[kDown], to[kDownBias]},
          .adapters = {to[kGateUpA], to[kGateB], to[kUpB], to[kDownA], to[kDownB]}};
}

std::vector<Tensor*> TrainingData::tensors() { return tensors_of(*this); }

std::vector<const Tensor*> TrainingData::tensors() const { return tensors_of(*this); }

std::vector<double> elements_of(const TensorView& view) {
  if (view.rank < 3) return reference::values_of(view);
  std::vector<double> elements;
  for (std::int64_t index = 0; index < view.shape[0]; ++index) {
    const std::vector<double> matrix = reference::values_of({view.slice(0, index, 1).data,
                                                             view.dtype,
                                                             {view.shape[1], view.shape[2]},
                                                             {view.strides[1], view.strides[2]}});
    elements.insert(elements.end(), matrix.begin(), matrix.end());
  }
  return elements;
}

}  // namespace moekit::test
