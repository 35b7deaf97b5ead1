#include <functional>

#include "layer/check.h"
#include "layer/reference_codes.h"
#include "moekit/reference.h"
#include "plan/packing.h"
#include "support/layer_data.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

constexpr LayerFields kLayer{.experts = 2, .top_k = 1, .hidden = 160, .inter = 192};

TEST(QuantisedSpec, RefusesWhatDoesNotGoTogether) {
  const auto spec_with = [](const std::function<void(LayerFields&)>& edit) {
    return [=] {
      LayerFields fields = kLayer;
      edit(fields);
      static_cast<void>(LayerSpec(fields));
    };
  };
  EXPECT_TRUE(refuses(spec_with([](auto& fields) { fields.io_type = DType::fp16; }),
                      "io_type must be bf16 with bf16 weights, got fp16"));
  EXPECT_TRUE(refuses(spec_with([](auto& fields) { fields.io_type = DType::int8; }),
                      "io_type must be fp32, fp16 or bf16, got int8"));
  EXPECT_TRUE(
      refuses(spec_with([](auto& fields) { fields.transforms_inputs = true; }), "needs quantised weights"));
  EXPECT_TRUE(refuses(spec_with([](auto& fields) {
                        fields.format = Format::nvfp4;
                        fields.input_format = InputFormat::fp8_token;
                      }),
                      "input format fp8_token does not go with nvfp4 weights, which take plain, nvfp4"));
}

TEST(QuantisedSpec, DescribesItsFormats) {
  const LayerCase setup = LayerCase{.layer = kLayer}.in({Format::fp8, InputFormat::fp8_block}, DType::fp16);
  EXPECT_EQ(LayerSpec(setup.layer).describe(),
            "2 experts, top-1, hidden 160, inter 192, swiglu, fp8 weights, fp16 io, fp8_block inputs");
}

testing::AssertionResult refuses_edit(const Scheme& scheme, void (*edit)(ExpertWeights&),
                                      std::string_view cause) {
  const LayerData data(LayerCase{.layer = kLayer, .layout = kSeparateLayout}.in(scheme), Device::cpu());
  ExpertWeights weights = data.weights();
  check_weights(data.spec(), weights);
  edit(weights);
  return refuses(
      [&] {
        check_weights(data.spec(), weights);
        check_packing(data.spec(), Device::cpu(), weights);
      },
      cause);
}

TEST(QuantisedWeights, ErrorsNameTheTensorTheRuleAndTheValue) {
  struct Case {
    Format format;
    void (*edit)(ExpertWeights&);
    const char* cause;
  };
  using enum Format;
  using Weights = ExpertWeights;
  const Case cases[] = {
      {fp8, [](Weights& all) { all.up.scales = {}; }, "the up scales must be [2, 2, 2], got nothing"},
      {fp8, [](Weights& all) { all.down.grid.column_offset = 96; },
       "the down scales must be [2, 2, 3], got [2, 2, 2]"},
      {fp8, [](Weights& all) { all.gate.grid.rows = 0; },
       "the grid of the gate scales must have blocks from 1"},
      {fp8, [](Weights& all) { all.gate.grid.row_offset = 128; }, "at offsets 128 and 0"},
      {fp8, [](Weights& all) { all.up.scales.dtype = DType::bf16; }, "the up scales must be fp32, got bf16"},
      {fp8, [](Weights& all) { all.up.zero_points = all.up.scales; },
       "fp8 weights do not take the up zero points"},
      {fp8, [](Weights& all) { all.up.packing = Packing::cuda; }, "fp8 has no packing"},
      {fp8_tensor, [](Weights& all) { all.up.grid = {}; },
       "blocks of kWhole×kWhole and no offsets for fp8_tensor"},
      {mxfp4, [](Weights& all) { all.up.grid.columns = 16; },
       "blocks of 1×32 and no offsets for mxfp4, got blocks of 1×16"},
      {mxfp4, [](Weights& all) { all.up.weight.shape[2] = 160; },
       "the up weight must be [2, 192, 80], got [2, 192, 160]"},
      {mxfp4, [](Weights& all) { all.up.packing = Packing::cuda; }, "is packed, so it must be [2, bytes]"},
      {mxfp4,
       [](Weights& all) {
         all.up = {.weight = {all.up.weight.data, DType::uint8, {2, 64}}, .packing = Packing::cuda};
       },
       "the up weight is in a packing that cpu does not read"},
      {nvfp4, [](Weights& all) { all.down.global_scales = {}; },
       "the down global scales must be [2], got nothing"},
      {int4, [](Weights& all) { all.up.grid.rows = 2; }, "blocks of 1 row for int4"},
      {int4, [](Weights& all) { all.up.zero_points = all.up.scales; },
       "the up zero points must be uint8, got bf16"},
      {int8, [](Weights& all) { all.down_input.order = all.up.scales; },
       "down_input.order was given, but the spec does not set transforms_inputs"},
      {int8, [](Weights& all) { all.down_input.scale = all.up.scales; },
       "input format plain does not take down_input.scale"},
      {bf16, [](Weights& all) { all.up.scales = all.up.weight; }, "bf16 weights do not take the up scales"},
  };
  for (const Case& each : cases)
    EXPECT_TRUE(refuses_edit({each.format, InputFormat::plain}, each.edit, each.cause));
  EXPECT_TRUE(refuses_edit(
      {fp8, InputFormat::fp8_static}, [](Weights& all) { all.gate_up_input.scale = {}; },
      "input format fp8_static needs gate_up_input.scale"));
}

std::vector<double> row_of(Format format, const Projection& projection, int row) {
  std::vector<double> values(kLayer.hidden);
  reference::decode_row(format, projection, row, values);
  return values;
}

void expect_halves_of_the_whole(const LayerCase& setup) {
  SCOPED_TRACE(setup.describe());
  const Format format = setup.layer.format;
  const LayerData data = LayerData::drawn(setup);
  const Scales& scales = data.up_scales;
  const Projection whole{data.up.view,       {}, scales.blocks.view, setup.grid(), scales.zero_points.view,
                         scales.globals.view};
  const ExpertWeights split = data.weights();
  check_weights(data.spec(), split);
  const bool interleaved = setup.layout.interleaved;
  for (int row = 0; row < kLayer.inter; ++row) {
    ASSERT_EQ(row_of(format, split.gate, row), row_of(format, whole, interleaved ? 2 * row : row));
    ASSERT_EQ(row_of(format, split.up, row),
              row_of(format, whole, interleaved ? 2 * row + 1 : kLayer.inter + row));
  }
}

TEST(QuantisedWeights, TheHalvesOfAFusedTensorKeepTheirScales) {
  for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[2]}) {
    for (const Format format : all_formats()) {
      LayerCase setup{
          .layer = kLayer, .layout = layout, .quantized = {.zero_points = format == Format::int4}};
      if (is_quantized(format)) expect_halves_of_the_whole(setup.in({format, InputFormat::plain}));
    }
    for (const ScaleGrid& grid : {ScaleGrid{2, 32, 1}, ScaleGrid{128, 128, 101}, ScaleGrid{500, 64, 499}}) {
      expect_halves_of_the_whole(LayerCase{.layer = kLayer, .layout = layout, .quantized = {.grid = grid}}.in(
          {Format::fp8, InputFormat::plain}));
    }
  }
  const LayerData odd(
      LayerCase{.layer = kLayer, .layout = kStoredLayouts[2], .quantized = {.grid = ScaleGrid{3, 32}}}.in(
          {Format::fp8, InputFormat::plain}),
      Device::cpu());
  EXPECT_TRUE(refuses([&] { static_cast<void>(odd.weights()); }, "blocks of 1 row or an even number, got 3"));
}

// One token through an expert whose output is twice the sum of its inputs, as its input format has them.
double twice_the_sum(const Scheme& scheme, const std::vector<double>& x) {
  LayerCase setup{.layer = {.experts = 1, .top_k = 1, .hidden = static_cast<int>(x.size()), .inter = 1},
                  .tokens = 1};
  setup.layer.activation.kind = Activation::Kind::identity;
  LayerData data = LayerData::drawn(setup.in(scheme, DType::fp32));
  data.up_scales.fill_with(data.up, scheme.format, 1);
  data.down_scales.fill_with(data.down, scheme.format, 2);
  data.x.assign(x);
  data.topk_weights.fill(1);
  data.gate_up_input.scale.fill(0.5);
  data.down_input.scale.fill(1);
  return reference::expert_rows(data.spec(), data.device, data.weights(), data.batch(),
                                std::vector<std::int64_t>{0})[0];
}

TEST(QuantisedReference, QuantisesInputsAsWorkedOutOnPaper) {
  using enum InputFormat;
  EXPECT_EQ(twice_the_sum({Format::int4, plain}, {300, 8.5}), 617);
  // 300 saturates at 224, and 8.5 is a tie that goes to 8. Their sum, 232, is a tie that goes to 224.
  EXPECT_EQ(twice_the_sum({Format::fp8, fp8_static}, {300, 8.5}), 448);
  // The scale is 2, so 38 is a tie that goes to 40. A lone intermediate is its own largest value.
  EXPECT_NEAR(twice_the_sum({Format::fp8, fp8_token}, {896, 38}), 2 * 936, 1e-3);
  // The scale rises from 450 / 448 to 2, and 450 becomes 448.
  EXPECT_EQ(twice_the_sum({Format::fp8, fp8_block_e8m0}, {450, -416}), 64);
  // The scale rises from 7 / 6 to 2, giving 8 and −4.
  EXPECT_EQ(twice_the_sum({Format::mxfp4, mxfp4}, {7, -5}), 8);
  // The scale is E4M3(17 / 3)·0.5 = 2.75, giving 16.5 and 5.5. For their sum it is E4M3(22 / 6) = 3.75.
  EXPECT_EQ(twice_the_sum({Format::nvfp4, nvfp4}, {17, 6}), 45);
}

}  // namespace
}  // namespace moekit::test
