#include "support/conformance.h"
#include "support/drawn_cases.h"
#include "support/route_case.h"

namespace moekit::test {
namespace {

RouteCase draw_route_case() {
  RouteCase setup{.routing = Routing::method(pick(Routing::method_names()), 2),
                  .tokens = pick(0, 9),
                  .expert_scale = one_in(3),
                  .float_type = pick_up_to(DType::bf16),
                  .transposed = one_in(4),
                  .seed = static_cast<std::uint64_t>(pick(1, 1000))};
  const int group_size = pick(2, 70);
  Routing& routing = setup.routing;
  if (routing.scoring != Routing::Scoring::sparsemixer) {
    routing.groups = one_in(2) ? pick(2, 40) : 1;
    routing.kept_groups = pick(1, routing.groups);
    routing.top_k = pick(1, std::min(kMaxTopK, routing.kept_groups * group_size));
    setup.selection_bias = one_in(2);
  }
  routing.scale = static_cast<float>(pick(1, 8)) / 2;
  setup.experts = routing.groups * group_size;
  return setup;
}

class Properties : public ConformanceTest {
 protected:
  void check_drawn(LayerCase (*draw_case)()) {
    check_property([&] {
      const LayerData inputs = LayerData::drawn(draw_case());
      const std::string faults = faults_of(inputs, expected_of(inputs));
      return faults.empty() ? faults : inputs.setup.describe() + "\n" + faults;
    });
  }
};

TEST_P(Properties, EveryTacticMatchesTheReference) { check_drawn(draw_layer_case); }

TEST_P(Properties, EveryTacticMatchesTheReferenceOnQuantisedWeights) { check_drawn(draw_quantized_case); }

TEST_P(Properties, RoutingMatchesThePlainOne) {
  check_property([] { return fault_in_route(device(), draw_route_case()); });
}

MOEKIT_TEST_ON_EVERY_DEVICE(Properties);

}  // namespace
}  // namespace moekit::test
