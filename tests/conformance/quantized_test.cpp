#include <algorithm>
#include <cmath>
#include <map>

#include "layer/codecs.h"
#include "moekit/quantize.h"
#include "moekit/reference.h"
#include "support/conformance.h"

namespace moekit::test {
namespace {

// Each dimension has a whole block of 128 and a part of one.
constexpr LayerFields kLayer{.experts = 3, .top_k = 2, .hidden = 160, .inter = 160};
// The ones that the fast kernels take.
constexpr Layout kRowLayouts[] = {kSeparateLayout, kStoredLayouts[0], kStoredLayouts[2]};

class Quantised : public ConformanceTest {
 protected:
  // What a test does not set takes turns, with periods that share no factor.
  void check_varied(LayerCase setup, const Scheme& scheme) {
    constexpr int kTokens[] = {1, 18, 3, 40, 18};
    ++turn_;
    setup.tokens = kTokens[turn_ % std::size(kTokens)];
    setup.layout = kRowLayouts[turn_ % std::size(kRowLayouts)];
    setup.seed = turn_;
    check(setup.in(scheme, turn_ % 11 % 2 == 0 ? DType::bf16 : DType::fp16));
  }

 private:
  std::size_t turn_ = 0;
};

TEST_P(Quantised, FormatsByInputFormatsByActivations) {
  for (const Activation& activation : all_activations()) {
    for (const Scheme& scheme : all_schemes()) {
      LayerCase setup{.layer = kLayer, .biases = Biases::both, .spread = kClampingSpread};
      setup.layer.activation = activation;
      check_varied(setup, scheme);
    }
  }
}

TEST_P(Quantised, IoTypesInWholeBlocks) {
  for (const Scheme& scheme : all_schemes()) {
    for (const DType io_type : {DType::bf16, DType::fp16, DType::fp32}) {
      check(LayerCase{.layer = {.experts = 2, .top_k = 1, .hidden = 256, .inter = 256},
                      .tokens = io_type == DType::fp32 ? 5 : 20,
                      .layout = kSeparateLayout}
                .in(scheme, io_type));
    }
  }
}

TEST_P(Quantised, SeveralTilesInEveryDimension) {
  const LayerCase setup{.layer = {.experts = 2, .top_k = 1, .hidden = 416, .inter = 288},
                        .tokens = 300,
                        .routes = Routes::one_expert,
                        .biases = Biases::both};
  for (const Scheme& scheme : all_schemes()) {
    const LayerData inputs = LayerData::drawn(setup.in(scheme));
    check(inputs, expected_of(inputs, on_gpu() ? 300 : 40));
  }
}

TEST_P(Quantised, IntegerGroupsByZeroPointsByScaleTypes) {
  for (const int group : {32, 64, 128, ScaleGrid::kWhole}) {
    for (const DType scale_type : {DType::fp32, DType::fp16, DType::bf16}) {
      LayerCase setup{.layer = kLayer, .quantized = {.grid = ScaleGrid{1, group}, .scale_type = scale_type}};
      check_varied(setup, {Format::int8, InputFormat::plain});
      for (const bool zero_points : {false, true}) {
        setup.quantized.zero_points = zero_points;
        for (const InputFormat input : {InputFormat::plain, InputFormat::fp8_token}) {
          check_varied(setup, {Format::int4, input});
        }
      }
    }
  }
}

// Offsets are what a shard has if it starts within a block.
TEST_P(Quantised, OtherGridsAndOffsets) {
  const LayerFields layer{.experts = 3, .top_k = 2, .hidden = 256, .inter = 192};
  for (const ScaleGrid& grid : std::vector<ScaleGrid>{{128, 128, 64, 64},
                                                      {128, 128, 96, 0},
                                                      {128, 128, 0, 32},
                                                      {64, 64},
                                                      {1, 128},
                                                      {16, 256},
                                                      {32, 96, 8, 64},
                                                      {6, 10, 3, 7}}) {
    for (const InputFormat input : {InputFormat::plain, InputFormat::fp8_block, InputFormat::fp8_token}) {
      check_varied({.layer = layer, .quantized = {.grid = grid}}, {Format::fp8, input});
      const ScaleGrid by_row{1, grid.columns, 0, grid.column_offset};
      check_varied({.layer = layer, .quantized = {.grid = by_row, .zero_points = true}},
                   {Format::int4, input});
    }
  }
}

// The same values at odd addresses, stored row by row or column by column.
void store_again(Tensor& scales, bool by_column) {
  if (!scales.view.given()) return;
  const auto& shape = scales.view.shape;
  Tensor moved(scales.memory.device(), scales.view.dtype,
               {shape[0], shape[by_column ? 2 : 1], shape[by_column ? 1 : 2]}, Spacing::misaligned);
  const std::vector<double> values = scales.values();
  std::vector<double> stored = values;
  for (std::int64_t i = 0; by_column && i < std::ssize(values); ++i) {
    const std::int64_t place = i % (shape[1] * shape[2]);
    stored[i - place + place % shape[2] * shape[1] + place / shape[2]] = values[i];
  }
  moved.assign(stored);
  if (by_column) moved.view = moved.view.transposed(1, 2);
  scales = std::move(moved);
}

// Kernels fetch several scales of a row at once, so these rows are long enough for many such batches.
TEST_P(Quantised, LongRowsOfScalesInAnyStrides) {
  const auto check_stored = [&](const Scheme& scheme, const QuantizedOptions& options) {
    for (const bool by_column : {false, true}) {
      const LayerCase setup{.layer = {.experts = 2, .top_k = 1, .hidden = 2720, .inter = 96},
                            .tokens = 5,
                            .layout = kSeparateLayout,
                            .quantized = options};
      const LayerData inputs = LayerData::drawn(setup.in(scheme));
      const Expected expected = expected_of(inputs);
      LayerData data = inputs.copy_on(device());
      for (Scales* scales : {&data.gate_scales, &data.up_scales, &data.down_scales}) {
        store_again(scales->blocks, by_column);
        store_again(scales->zero_points, by_column);
      }
      // These two back ends are batch-invariant, so their tactics must agree to the bit.
      std::map<std::string, std::vector<double>> results;
      judge_tactics(data, [&](const Plan& plan) -> std::string {
        if (std::string fault = fault_in_runs(plan, data, expected); !fault.empty()) return fault;
        const std::string backend(plan.tactic_for(data.weights(), data.batch()).substr(0, 4));
        if (backend != "sm90" && backend != "sm80") return "";
        const std::vector<double> y = data.y.values();
        return results.try_emplace(backend, y).first->second == y ? "" : "differs from another tactic";
      });
    }
  };
  check_stored({Format::mxfp8, InputFormat::plain}, {});
  check_stored({Format::fp8, InputFormat::fp8_block}, {.grid = ScaleGrid{128, 128, 0, 64}});
  for (const ScaleGrid& grid :
       std::vector<ScaleGrid>{{1, 32}, {1, 96}, {1, 128}, {1, 256, 0, 128}, {1, 512}}) {
    check_stored({Format::int8, InputFormat::plain}, {.grid = grid, .scale_type = DType::fp16});
    for (const bool zero_points : {false, true})
      check_stored({Format::int4, InputFormat::plain}, {.grid = grid, .zero_points = zero_points});
  }
}

TEST_P(Quantised, InputTransforms) {
  using enum InputFormat;
  for (const Scheme& scheme : std::vector<Scheme>{{Format::int4, plain},
                                                  {Format::int4, fp8_static},
                                                  {Format::int4, fp8_block},
                                                  {Format::int8, plain},
                                                  {Format::fp8, fp8_block},
                                                  {Format::nvfp4, nvfp4}}) {
    for (const bool one_transform : {false, true}) {
      for (QuantizedOptions options : std::vector<QuantizedOptions>{
               {}, {.order = true}, {.pre_scale = DType::fp32}, {.order = true, .pre_scale = DType::bf16}}) {
        options.one_transform = one_transform;
        LayerCase setup{.layer = kLayer, .routes = Routes::scattered, .quantized = options};
        setup.layer.transforms_inputs = true;
        setup.layer.weight_on_input = options.order == one_transform;
        check_varied(setup, scheme);
      }
    }
  }
}

TEST_P(Quantised, OneStaticScaleForAllExperts) {
  for (const Scheme& scheme : all_schemes()) {
    if (scheme.input_format != InputFormat::fp8_static && scheme.input_format != InputFormat::nvfp4) continue;
    for (int turn = 0; turn < 2; ++turn)
      check_varied({.layer = kLayer, .quantized = {.one_transform = true}}, scheme);
  }
}

TEST_P(Quantised, IntermediateSizesThatEndWithinABlock) {
  for (const int inter : {192, 352, 1408, 2880}) {
    for (const Format format : all_formats()) {
      if (!is_quantized(format)) continue;
      const LayerCase setup{.layer = {.experts = 2, .top_k = 1, .hidden = 64, .inter = inter}};
      check_varied(setup, {format, InputFormat::plain});
      check_varied(
          setup, {format, format == Format::fp8 ? InputFormat::fp8_block : input_formats_for(format).back()});
    }
  }
}

// With terms of one sign, an accumulator that truncates drifts furthest.
TEST_P(Quantised, SumsOf14336PositiveTerms) {
  using enum InputFormat;
  for (const Scheme& scheme : std::vector<Scheme>{{Format::fp8, fp8_block},
                                                  {Format::fp8_tensor, fp8_static},
                                                  {Format::fp8_channel, fp8_token},
                                                  {Format::mxfp4, plain}}) {
    LayerCase setup{.layer = {.experts = 1, .top_k = 1, .hidden = 32, .inter = 14336}, .tokens = 16};
    setup.layer.activation.kind = Activation::Kind::relu;
    LayerData data = LayerData::drawn(setup.in(scheme));
    data.down_scales.fill_with(data.down, scheme.format, 0x3p-14);
    check(data, expected_of(data));
  }
}

TEST_P(Quantised, UnpackedFourBitWeights) {
  for (const Scheme& scheme : all_schemes()) {
    if (is_four_bit(scheme.format)) check_varied({.layer = kLayer, .quantized = {.unpacked = true}}, scheme);
  }
}

// A row's error hides its smallest weights, so here each expert's first matrix holds one code alone.
TEST_P(Quantised, EveryCodeOnItsOwn) {
  for (const Format format : all_formats()) {
    if (!is_quantized(format)) continue;
    const int codes = is_four_bit(format) ? 16 : 256;
    for (const DType io_type : {DType::bf16, DType::fp16}) {
      LayerCase setup{.layer = {.experts = codes, .top_k = 1, .hidden = 32, .inter = 32}, .tokens = codes};
      setup.layer.activation.kind = Activation::Kind::identity;
      LayerData data = LayerData::drawn(setup.in({format, InputFormat::plain}, io_type));
      data.up_scales.blocks.fill(1);
      data.up_scales.globals.fill(1);
      data.x.fill(1.0 / 32);
      std::vector<double> ids;
      for (int code = 0; code < codes; ++code) {
        const bool nan = storage_type(format) == DType::fp8_e4m3 && std::isnan(E4M3::decode(code));
        ids.push_back(nan ? -1 : code);
        const MutableTensorView matrix = data.up.view.slice(0, code, 1);
        std::fill_n(static_cast<std::uint8_t*>(matrix.data), matrix.elements(),
                    codes == 16 ? 17 * code : code);
      }
      data.topk_ids.assign(ids);
      check(data, expected_of(data));
    }
  }
}

TEST_P(Quantised, ZeroRowsAndBlocksAmongOthers) {
  for (const Scheme& scheme : all_schemes()) {
    LayerData data =
        LayerData::drawn(LayerCase{.layer = kLayer, .tokens = 6, .layout = kSeparateLayout}.in(scheme));
    // Token 1 is all zeros and token 3 starts with 128. So does the intermediate of expert 0.
    std::vector<double> x = data.x.values();
    std::fill_n(x.begin() + kLayer.hidden, kLayer.hidden, 0);
    std::fill_n(x.begin() + std::ptrdiff_t{3} * kLayer.hidden, 128, 0);
    data.x.assign(x);
    std::vector<double> up = data.up.values();
    std::fill_n(up.begin(), 128 * data.up.view.shape[2], scheme.format == Format::int4 ? 0x88 : 0);
    data.up.assign(up);
    // Checkpoints give all-zero blocks a scale of 0, or the least that E8M0 has.
    std::vector<double> scales = data.down_scales.blocks.values();
    scales.back() = 0;
    data.down_scales.blocks.assign(scales);
    check(data, expected_of(data));
  }
}

// Some kernels keep their sums in units of the latest scale, and so divide by each.
TEST_P(Quantised, ScalesOfZeroTinyOrNegativeAmongOthers) {
  using enum InputFormat;
  for (const Scheme& scheme :
       std::vector<Scheme>{{Format::int4, plain}, {Format::int4, fp8_block}, {Format::int8, plain}}) {
    LayerData data =
        LayerData::drawn(LayerCase{.layer = {.experts = 2, .top_k = 1, .hidden = 384, .inter = 160},
                                   .tokens = 12,
                                   .layout = kSeparateLayout,
                                   .quantized = {.grid = ScaleGrid{1, 32}, .scale_type = DType::fp32}}
                             .in(scheme));
    constexpr double kFactors[] = {1, 0, 0, -1, 1e-36, 1, 1e-12};
    for (Tensor* blocks : {&data.up_scales.blocks, &data.down_scales.blocks}) {
      std::vector<double> scales = blocks->values();
      for (std::size_t i = 0; i < scales.size(); ++i) scales[i] *= kFactors[i % std::size(kFactors)];
      blocks->assign(scales);
    }
    // Every fourth block of inputs is tiny.
    std::vector<double> x = data.x.values();
    for (std::size_t i = 0; i < x.size(); ++i) x[i] *= i / 128 % 4 == 0 ? 1e-30 : 1;
    data.x.assign(x);
    check(data, expected_of(data));
  }
}

// Of a layer with gate and up apart. Only the first shard has the down bias.
ExpertWeights inner_shard(const LayerCase& setup, ExpertWeights weights, int first, int count) {
  const auto cut_blocks = [&](Projection& projection, int dim, int size, int& offset) {
    if (size == ScaleGrid::kWhole) return;
    offset = first % size;
    const int blocks = (offset + count + size - 1) / size;
    projection.scales = projection.scales.slice(dim, first / size, blocks);
    projection.zero_points = projection.zero_points.slice(dim, first / size, blocks);
  };
  for (Projection* projection : {&weights.gate, &weights.up}) {
    projection->weight = projection->weight.slice(1, first, count);
    projection->bias = projection->bias.slice(1, first, count);
    cut_blocks(*projection, 1, projection->grid.rows, projection->grid.row_offset);
  }
  const int per_byte = is_four_bit(setup.layer.format) ? 2 : 1;
  Projection& down = weights.down;
  down.weight = down.weight.slice(2, first / per_byte, count / per_byte);
  cut_blocks(down, 2, down.grid.columns, down.grid.column_offset);
  if (first > 0) down.bias = {};
  return weights;
}

TEST_P(Quantised, ShardsThatCutABlockSumToTheWholeLayer) {
  for (const Format format : all_formats()) {
    if (!is_quantized(format)) continue;
    const LayerData inputs =
        LayerData::drawn({.layer = {.experts = 4, .top_k = 2, .hidden = 256, .inter = 384, .format = format},
                          .tokens = 19,
                          .layout = kSeparateLayout,
                          .biases = Biases::both,
                          .quantized = {.zero_points = format == Format::int4}});
    LayerData data = inputs.copy_on(device());
    data.y.fill(0);
    Batch batch = data.batch();
    batch.addend = batch.y;
    LayerFields fields = inputs.setup.layer;
    fields.inter = 192;
    const Plan plan(LayerSpec(fields), device(), {.max_tokens = 19});
    for (const int first : {0, 192}) {
      const QuantizedExperts shard = QuantizedExperts::upload(
          plan.spec(), device(), inner_shard(inputs.setup, inputs.weights(), first, 192));
      const Region workspace(device(), plan.workspace_bytes());
      plan.run(shard.weights(), batch, {.workspace = workspace.data()});
      ASSERT_TRUE(workspace.guards_intact());
    }
    EXPECT_EQ(fault_in_output(data, expected_of(inputs)), "") << name_of(format);
  }
}

TEST_P(Quantised, TheKernelsNameSaysWhatItComputesIn) {
  const LayerData data(LayerCase{.layer = kLayer, .tokens = 4}.in({Format::mxfp4, InputFormat::plain}),
                       device());
  const Plan plan(data.spec(), device());
  const std::string_view name = plan.tactic_for(data.weights(), data.batch());
  EXPECT_TRUE(name.ends_with(" (mxfp4 as bf16)") || name.ends_with(" (mxfp4 as fp32)")) << name;
}

MOEKIT_TEST_ON_EVERY_DEVICE(Quantised);

// Guards the tests above: the limit and the slack must not admit these slips of a kernel.
class QuantisedChecks : public testing::Test {
 protected:
  template <typename Slip>
  static void expect_caught(const Scheme& scheme, const Slip& slip) {
    LayerData data =
        LayerData::drawn(LayerCase{.layer = kLayer, .tokens = 18, .layout = kSeparateLayout}.in(scheme));
    const Expected right = expected_of(data);
    slip(data);
    data.y.assign(expected_of(data).rows);
    EXPECT_NE(fault_in_output(data.y, right, reference::error_limit(LayerSpec(data.setup.in(scheme).layer))),
              "")
        << data.setup.describe();
  }

  // Each entry takes the value of the next.
  static void shift(Tensor& tensor) {
    std::vector<double> values = tensor.values();
    std::rotate(values.begin(), values.begin() + 1, values.end());
    tensor.assign(values);
  }
};

TEST_F(QuantisedChecks, CatchAWrongScaleIndex) {
  for (const Scheme& scheme : all_schemes()) {
    expect_caught(scheme, [](LayerData& data) { shift(data.gate_scales.blocks); });
    expect_caught(scheme, [](LayerData& data) { shift(data.down_scales.blocks); });
    expect_caught(scheme, [](LayerData& data) { std::swap(data.gate_scales, data.up_scales); });
    if (scheme.input_format != InputFormat::fp8_static && scheme.input_format != InputFormat::nvfp4) continue;
    expect_caught(scheme, [](LayerData& data) { shift(data.gate_up_input.scale); });
    expect_caught(scheme, [](LayerData& data) { shift(data.down_input.scale); });
  }
}

TEST_F(QuantisedChecks, CatchInputsThatAreNotQuantisedOrQuantisedByAnotherRule) {
  for (const Scheme& scheme : all_schemes()) {
    if (scheme.input_format == InputFormat::plain) continue;
    expect_caught(scheme, [](LayerData& data) {
      data.setup.layer.input_format = InputFormat::plain;
      data.gate_up_input = {};
      data.down_input = {};
    });
  }
  expect_caught({Format::fp8, InputFormat::fp8_block},
                [](LayerData& data) { data.setup.layer.input_format = InputFormat::fp8_block_e8m0; });
}

}  // namespace
}  // namespace moekit::test
