#include "support/plain_block.h"

#include <cmath>

#include "layer/reference.h"
#include "support/plain_routing.h"

namespace moekit::test {
namespace {

using reference::values_of;
using Values = std::vector<double>;

// Logits summed in fp32 are off by about 1e-6, and no score rises faster than its logit.
constexpr double kSmallestDecisiveGap = 1e-5;

Values row_of(const TensorView& tensor, std::int64_t row) { return values_of(tensor.slice(0, row, 1)); }

Values project(const Linear& linear, const Values& input) {
  Values output = linear.bias.given() ? values_of(linear.bias) : Values(linear.weight.shape[0]);
  const Values weight = values_of(linear.weight);
  for (std::size_t index = 0; index < weight.size(); ++index) {
    output[index / input.size()] += weight[index] * input[index % input.size()];
  }
  return output;
}

Values normalised(Values row, const TensorView& weight, double epsilon, double scale) {
  double mean_square = 0;
  for (const double value : row) mean_square += value * value / static_cast<double>(row.size());
  const Values gains = values_of(weight);
  for (std::size_t index = 0; index < row.size(); ++index) {
    row[index] *= gains[index] * scale / std::sqrt(mean_square + epsilon);
  }
  return row;
}

Values rounded(Values row, DType type) {
  for (double& value : row) value = reference::rounded(value, type);
  return row;
}

// `addend` may be empty.
Values run_experts(const LayerFields& layer, const ExpertWeights& weights, const Values& x,
                   const PlainRoute& route, const Values& addend) {
  const LayerSpec spec(layer);
  const auto row = [](DType type, const Values& values) {
    return values.empty() ? Tensor() : Tensor::of(Device::cpu(), type, {1, std::ssize(values)}, values);
  };
  const Tensor input = row(spec.io_type(), x);
  return reference::expert_rows(
      spec, Device::cpu(), weights,
      {input.view, row(DType::int32, route.ids).view, row(DType::fp32, route.weights).view, input.view,
       row(spec.io_type(), addend).view},
      std::vector<std::int64_t>{0});
}

PlainRoute route_token(const BlockSpec& spec, const BlockWeights& weights, const BlockBatch& batch,
                       std::int64_t token) {
  Values input = row_of(batch.router_input.given() ? batch.router_input : batch.x, token);
  if (spec.router_norm_epsilon) {
    input =
        normalised(input, weights.router_input_scale, *spec.router_norm_epsilon, 1 / std::sqrt(spec.hidden));
  }
  PlainRouteInputs inputs{project(weights.router, input), values_of(weights.selection_bias),
                          values_of(weights.expert_scale)};
  if (weights.expert_table.given()) {
    inputs.table_entry =
        row_of(weights.expert_table, static_cast<std::int64_t>(row_of(batch.token_ids, token)[0]));
  }
  return plain_route(spec.routing, inputs);
}

Values output_row(const BlockSpec& spec, const BlockWeights& weights, const Values& x, PlainRoute route) {
  const DType type = LayerSpec(spec.experts).io_type();
  const double gate =
      weights.shared_gate.given() ? 1 / (1 + std::exp(-project({.weight = weights.shared_gate}, x)[0])) : 1;
  for (int slice = 0; slice < spec.routing.fused_shared; ++slice) {
    route.ids.push_back(spec.router_outputs() + slice);
    route.weights.push_back(gate);
  }
  Values shared;
  if (spec.shared) {
    const LayerFields layer{.experts = 1,
                            .top_k = 1,
                            .hidden = spec.hidden,
                            .inter = spec.shared->inter,
                            .activation = spec.shared->activation,
                            .format = spec.shared->format.value_or(spec.experts.format),
                            .io_type = spec.experts.io_type};
    shared = run_experts(layer, weights.shared, x, {{0}, {gate}}, {});
  }
  if (!spec.latent) return run_experts(spec.experts, weights.experts, x, route, shared);

  Values sum = run_experts(spec.experts, weights.experts, project(weights.latent_in, x), route, {});
  if (spec.latent_norm_epsilon) {
    sum = rounded(normalised(sum, weights.latent_norm, *spec.latent_norm_epsilon, 1), type);
  }
  Values y = project(weights.latent_out, sum);
  for (std::size_t index = 0; index < shared.size(); ++index) y[index] += shared[index];
  return rounded(y, type);
}

}  // namespace

Expected plain_block(const BlockSpec& spec, const BlockWeights& weights, const BlockBatch& batch) {
  Expected expected;
  for (std::int64_t token = 0; token < batch.x.shape[0]; ++token) {
    const PlainRoute route = route_token(spec, weights, batch, token);
    if (route.margin < kSmallestDecisiveGap) continue;
    const Values row = output_row(spec, weights, row_of(batch.x, token), route);
    expected.tokens.push_back(token);
    expected.rows.insert(expected.rows.end(), row.begin(), row.end());
  }
  return expected;
}

}  // namespace moekit::test
