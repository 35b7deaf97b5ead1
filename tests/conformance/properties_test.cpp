#include <rapidcheck.h>

#include <cstdlib>

#include "layer/integer.h"
#include "support/conformance.h"
#include "support/route_case.h"

namespace moekit::test {
namespace {

int pick(int lowest, int highest) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(lowest, highest + 1));
}

bool one_in(int odds) { return pick(1, odds) == odds; }

template <typename Choice>
Choice pick(const std::vector<Choice>& choices) {
  return choices[pick(0, static_cast<int>(choices.size()) - 1)];
}

template <typename Enum>
Enum pick_up_to(Enum last) {
  return static_cast<Enum>(pick(0, static_cast<int>(last)));
}

// Seeds RapidCheck, unless RC_PARAMS asks for another search, as in "seed=7 max_success=5000".
const bool kSeeded = setenv("RC_PARAMS", "seed=1", /*overwrite=*/0) == 0;

void check_property(const std::function<std::string()>& fault_of_a_drawn_case) {
  ASSERT_TRUE(kSeeded);
  EXPECT_TRUE(rc::check([&] {
    if (const std::string fault = fault_of_a_drawn_case(); !fault.empty()) RC_FAIL(fault);
  }));
}

LayerCase draw_layer_case() {
  // Mostly widths and spacings that the fast kernels take.
  const auto width = [] { return one_in(6) ? pick(1, 70) : 8 * pick(1, 34); };
  const auto spacing = [] { return pick_up_to(one_in(3) ? Spacing::misaligned : Spacing::padded); };
  LayerCase setup{.layer = {.experts = pick(1, 20),
                            .top_k = pick(1, 6),
                            .hidden = width(),
                            .inter = width(),
                            .activation = pick(all_activations()),
                            .format = pick(plain_formats()),
                            .first_expert = one_in(3) ? pick(1, 50) : 0,
                            .identity_ids = {100, pick(0, 2)},
                            .weight_on_input = one_in(4)},
                  .tokens = pick(0, one_in(3) ? 120 : 12),
                  .routes = pick_up_to(Routes::scattered),
                  .layout = pick(all_layouts()),
                  .biases = pick_up_to(Biases::both),
                  .output = pick_up_to(Output::over_x),
                  .weight_spacing = spacing(),
                  .batch_spacing = spacing(),
                  .id_type = one_in(2) ? DType::int64 : DType::int32,
                  .topk_weight_type = pick_up_to(DType::bf16),
                  .spread = one_in(2) ? kClampingSpread : 1,
                  .seed = static_cast<std::uint64_t>(pick(1, 1000))};
  if (one_in(4)) setup.chunk_tokens = pick(3, 40);
  return setup;
}

LayerCase draw_quantized_case() {
  LayerCase setup = draw_layer_case().in(pick(all_schemes()), pick_up_to(DType::bf16));
  if (!one_in(3)) {
    setup.layer.hidden = round_up(setup.layer.hidden, 16);
    setup.layer.inter = round_up(setup.layer.inter, 16);
    setup.layout = pick(std::vector{kStoredLayouts[0], kStoredLayouts[2], kSeparateLayout});
    setup.weight_spacing = Spacing::packed;
  }
  const Format format = setup.layer.format;
  QuantizedOptions& options = setup.quantized;
  if (format == Format::fp8 || format == Format::int8 || format == Format::int4) {
    const int step = one_in(4) ? 2 : 32;
    const int rows = format == Format::fp8 ? step * pick(1, 4) : 1;
    const int columns = step * pick(1, 4);
    options.grid = {rows, columns, pick(0, rows - 1) / step * step, pick(0, columns - 1) / step * step};
    if (format != Format::fp8) options.scale_type = one_in(2) ? DType::fp32 : DType::bf16;
  }
  options.zero_points = format == Format::int4 && one_in(2);
  options.order = one_in(4);
  if (one_in(4)) options.pre_scale = pick_up_to(DType::bf16);
  options.one_transform = one_in(2);
  options.unpacked = one_in(8);
  setup.layer.transforms_inputs = options.order || options.pre_scale;
  return setup;
}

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
