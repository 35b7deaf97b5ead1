#pragma once

#include <vector>

#include "moekit/routing.h"

namespace moekit::test {

struct PlainRoute {
  std::vector<double> ids;
  std::vector<double> weights;
  // The smallest gap, short of a tie, that decided the choice. Where it is tiny, fp32 may choose otherwise.
  double margin = 1;
};

// What a router knows of one token, with finite logits. All but the logits may be empty.
struct PlainRouteInputs {
  std::vector<double> logits{};
  std::vector<double> selection_bias{};
  std::vector<double> expert_scale{};
  std::vector<double> table_entry{};
};

// Routing by sorting, in fp64, with no code of the library's. It leaves out fused shared experts.
PlainRoute plain_route(const Routing& routing, const PlainRouteInputs& inputs);

}  // namespace moekit::test
