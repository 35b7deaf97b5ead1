#include "support/block_data.h"

#include <cmath>

#include "bench/random.h"
#include "layer/block_spec.h"
#include "layer/projection.h"

namespace moekit::test {

BlockData::BlockData(const BlockCase& setup, Device device) {
  constexpr int kVocabulary = 11;
  const BlockSpec& spec = setup.spec;
  const DType type = LayerSpec(spec.experts).io_type();
  const int outputs = spec.router_outputs();
  const auto normal = [&](DType dtype, const std::vector<std::int64_t>& shape, double stddev) -> TensorView {
    const std::uint64_t seed = bench::derive_seed(setup.seed, inputs_.size());
    return inputs_.emplace_back(Tensor::normal(device, dtype, shape, seed, static_cast<float>(stddev))).view;
  };
  const auto linear = [&](int rows, int columns) {
    return Linear{normal(type, {rows, columns}, 1 / std::sqrt(columns)),
                  setup.biases ? normal(type, {rows}, 0.5) : TensorView()};
  };
  const auto projection = [&](int experts, int rows, int columns) {
    return Projection{normal(type, {experts, rows, columns}, 1 / std::sqrt(columns)),
                      setup.biases ? normal(type, {experts, rows}, 0.5) : TensorView()};
  };
  const auto mlps = [&](const LayerSpec& layer) {
    const auto gate_or_up = [&] { return projection(layer->experts, layer->inter, layer->hidden); };
    ExpertWeights plain{layer->activation.gated() ? gate_or_up() : Projection(), gate_or_up(),
                        projection(layer->experts, layer->hidden, layer->inter)};
    if (!is_quantized(layer->format)) return plain;
    std::vector<Tensor> on_host;
    for_each_tensor(plain, [&](TensorView& view) {
      for (const Tensor& input : inputs_) {
        if (input.view.data == view.data) view = on_host.emplace_back(input.copy_on(Device::cpu())).view;
      }
    });
    return quantized_.emplace_back(QuantizedExperts::quantize(layer, device, plain)).weights();
  };
  const auto integers = [&](const std::vector<std::int64_t>& shape, int choices, int top_k) -> TensorView {
    const auto ids = bench::random_routing({shape[0], choices, top_k, setup.seed}).ids;
    return inputs_.emplace_back(Tensor::of(device, DType::int64, shape, {ids.begin(), ids.end()})).view;
  };

  weights.router = linear(outputs, spec.hidden);
  weights.experts = mlps(LayerSpec(spec.experts));
  if (setup.selection_bias) weights.selection_bias = normal(DType::fp32, {outputs}, 0.1);
  if (setup.expert_scale) weights.expert_scale = normal(type, {outputs}, 1);
  if (spec.router_norm_epsilon)
    weights.router_input_scale = normal(type, {spec.hidden}, std::sqrt(spec.hidden));
  if (spec.shared) weights.shared = mlps(shared_layer(spec));
  if (setup.gate_on_fused || (spec.shared && spec.shared->gated)) {
    weights.shared_gate = linear(1, spec.hidden).weight;
  }
  if (spec.latent) {
    weights.latent_in = linear(spec.experts.hidden, spec.hidden);
    weights.latent_out = linear(spec.hidden, spec.experts.hidden);
  }
  if (spec.latent_norm_epsilon) weights.latent_norm = normal(type, {spec.experts.hidden}, 1);
  if (setup.expert_table) {
    weights.expert_table = integers({kVocabulary, spec.routing.top_k}, outputs, spec.routing.top_k);
    batch.token_ids = integers({setup.tokens}, kVocabulary, 1);
  }
  batch.x = normal(type, {setup.tokens, spec.hidden}, 1);
  if (setup.router_input) batch.router_input = normal(type, {setup.tokens, spec.hidden}, 3);
  y = Tensor(device, type, {setup.tokens, spec.hidden}, Spacing::padded);
  batch.y = y.view;
}

void BlockData::copy_inputs_from(const BlockData& source) {
  for (std::size_t index = 0; index < inputs_.size(); ++index) {
    inputs_[index].memory.copy_from(source.inputs_.at(index).memory);
  }
}

}  // namespace moekit::test
