#include "support/drawn_cases.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>

#include "layer/integer.h"

namespace moekit::test {
namespace {

// Seeds RapidCheck, unless RC_PARAMS asks for another search, as in "seed=7 max_success=5000".
const bool kSeeded = setenv("RC_PARAMS", "seed=1", /*overwrite=*/0) == 0;

}  // namespace

void check_property(const std::function<std::string()>& fault_of_a_drawn_case) {
  ASSERT_TRUE(kSeeded);
  EXPECT_TRUE(rc::check([&] {
    if (const std::string fault = fault_of_a_drawn_case(); !fault.empty()) RC_FAIL(fault);
  }));
}

int pick(int lowest, int highest) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(lowest, highest + 1));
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

}  // namespace moekit::test
