#include "support/route_case.h"

#include <fmt/core.h>

#include <cmath>

#include "support/plain_routing.h"

namespace moekit::test {
namespace {

// A choice score near 1 is off by a few units of 2^−24 in fp32.
constexpr double kSmallestDecisiveGap = 1e-6;
// A weight takes an exponential of a rounded difference of up to about 20, which is off by 20·2^−24 = 1.2e-6,
// and a sum of up to 8192 scores, which drifts by about √8192·2^−25 = 2.7e-6.
constexpr double kWeightTolerance = 1e-5;

std::string describe(const RouteCase& setup) {
  const Routing& routing = setup.routing;
  return fmt::format(
      "scoring {}, top-{} of {}, {} of {} groups, renormalize {}, bias {}, {} logits, {} tokens, seed {}",
      static_cast<int>(routing.scoring), routing.top_k, setup.experts, routing.kept_groups, routing.groups,
      routing.renormalize, setup.selection_bias, name_of(setup.float_type), setup.tokens, setup.seed);
}

}  // namespace

std::string fault_in_route(Device device, const RouteCase& setup) {
  const std::int64_t tokens = setup.tokens;
  const std::int64_t experts = setup.experts;
  const int top_k = setup.routing.top_k;
  const auto normal = [&](bool wanted, const std::vector<std::int64_t>& shape, int stream, float stddev) {
    if (!wanted) return Tensor();
    Tensor tensor(device, setup.float_type, shape, Spacing::packed, setup.fence);
    tensor.memory.copy_from(
        Tensor::normal(Device::cpu(), setup.float_type, shape, 3 * setup.seed + stream, stddev).memory);
    return tensor;
  };
  const Tensor logits =
      normal(true, {setup.transposed ? experts : tokens, setup.transposed ? tokens : experts}, 0, 2);
  const Tensor bias = normal(setup.selection_bias, {experts}, 1, 0.2F);
  const Tensor scale = normal(setup.expert_scale, {experts}, 2, 1);
  const Tensor ids(device, setup.id_type, {tokens, top_k}, Spacing::packed, setup.fence);
  const Tensor weights(device, DType::fp32, {tokens, top_k}, Spacing::packed, setup.fence);
  route(device, setup.routing,
        {setup.transposed ? logits.view.transposed(0, 1) : logits.view, ids.view, weights.view, bias.view,
         scale.view},
        {});
  if (!ids.memory.guards_intact() || !weights.memory.guards_intact())
    return describe(setup) + ": wrote past its outputs";

  const std::vector<double> all_logits = logits.values();
  const std::vector<double> got_ids = ids.values();
  const std::vector<double> got_weights = weights.values();
  PlainRouteInputs inputs{std::vector<double>(experts), bias.values(), scale.values()};
  int undecided = 0;
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      inputs.logits[expert] =
          all_logits[setup.transposed ? expert * tokens + token : token * experts + expert];
    }
    const PlainRoute expected = plain_route(setup.routing, inputs);
    const bool ranks_logits_alone = !setup.selection_bias && setup.routing.groups == 1 &&
                                    setup.routing.scoring != Routing::Scoring::sparsemixer;
    if (!ranks_logits_alone && expected.margin < kSmallestDecisiveGap) {
      ++undecided;
      continue;
    }
    for (int slot = 0; slot < top_k; ++slot) {
      const double id = got_ids[token * top_k + slot];
      const double weight = got_weights[token * top_k + slot];
      if (id == expected.ids[slot] &&
          std::abs(weight - expected.weights[slot]) <= kWeightTolerance * std::abs(expected.weights[slot])) {
        continue;
      }
      return fmt::format("{}: token {} slot {} has id {} and weight {}, not {} and {}", describe(setup),
                         token, slot, id, weight, expected.ids[slot], expected.weights[slot]);
    }
  }
  if (undecided > 2 + tokens / 2)
    return fmt::format("{}: {} tokens are too near a tie to check", describe(setup), undecided);
  return "";
}

}  // namespace moekit::test
