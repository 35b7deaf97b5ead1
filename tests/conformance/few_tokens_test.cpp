#include <cstdlib>

#include "support/conformance.h"
#include "support/gpu.h"

// The decode kernel divides a layer's weights among all warps of a GPU, so small layers leave most of it
// idle.
namespace moekit::test {
namespace {

class FewTokens : public ConformanceTest {
 protected:
  static std::string choice_for(const LayerCase& setup, PlanOptions options = {}) {
    const LayerData data(setup, device());
    options.max_tokens = setup.tokens;
    options.use_tables = false;
    return std::string(Plan(data.spec(), device(), options).tactic_for(data.weights(), data.batch()));
  }
  // `check` passes over a tactic that refuses.
  static void expect_split_strands(const LayerCase& setup) {
    if (!runs_hopper_code()) return;
    EXPECT_NO_THROW(choice_for(setup, {.tactic = "decode.strand_split"})) << setup.describe();
  }

  static bool runs_hopper_code() {
    return gpu_info().capability == 90 && std::getenv("CUDA_FORCE_PTX_JIT") == nullptr;
  }

  static std::vector<double> output_of(std::string tactic, LayerData& data) {
    const Plan plan(data.spec(), device(),
                    {.max_tokens = data.setup.tokens, .tactic = std::move(tactic), .batch_invariant = true});
    const Region workspace(device(), plan.workspace_bytes());
    data.reset_output(kNanPoison);
    plan.run(data.weights(), data.batch(), {.workspace = workspace.data()});
    return data.y.values();
  }
};

TEST_P(FewTokens, Int4InGroupsOfEachLength) {
  leave_out("simt");
  LayerCase setup{.layer = {.experts = 5, .top_k = 3, .hidden = 1696, .inter = 608}, .biases = Biases::both};
  for (const auto& [grid, scale_type] : {std::pair{ScaleGrid{1, 128}, DType::bf16},
                                         {ScaleGrid{1, 256, 0, 128}, DType::fp16},
                                         {ScaleGrid{1, ScaleGrid::kWhole}, DType::fp32}}) {
    setup.tokens = 2 * setup.tokens + 1;
    setup.routes = setup.tokens == 3 ? Routes::scattered : Routes::uniform;
    LayerCase int4 =
        setup.in({Format::int4, InputFormat::plain}, scale_type == DType::fp16 ? DType::fp16 : DType::bf16);
    int4.quantized = {.grid = grid, .scale_type = scale_type, .zero_points = scale_type != DType::bf16};
    check(int4);
    expect_split_strands(int4);
  }
}

// Only inter is whole groups of 128, whose MXFP8 scales are read as words.
TEST_P(FewTokens, EightBitsWithPlainInputs) {
  leave_out("simt");
  const LayerCase setup{
      .layer = {.experts = 4, .top_k = 3, .hidden = 1696, .inter = 640}, .tokens = 2, .biases = Biases::both};
  for (const Format format :
       {Format::fp8, Format::fp8_tensor, Format::fp8_channel, Format::mxfp8, Format::int8}) {
    for (const DType io_type : {DType::bf16, DType::fp16}) {
      const LayerCase eight_bits = setup.in({format, InputFormat::plain}, io_type);
      check(eight_bits);
      expect_split_strands(eight_bits);
    }
  }
}

// Blocks get several units, from two tiles, which their warps split at uneven places.
TEST_P(FewTokens, SharesThatSpanTilesAndEndWithinUnits) {
  leave_out("simt");
  for (const int tokens : {1, 2, 5}) {
    LayerCase setup{.layer = {.experts = 5, .top_k = 3, .hidden = 1696, .inter = 1120},
                    .tokens = tokens,
                    .routes = tokens == 2 ? Routes::scattered : Routes::uniform,
                    .biases = Biases::both};
    check(setup);
    check_in_next_scheme(setup);
  }
}

// Rounds of two, three and four strands, whose last stages lack some pieces.
TEST_P(FewTokens, StrandsThatWarpsShare) {
  leave_out("simt");
  for (const int top_k : {1, 3, 7}) {
    const LayerCase setup{.layer = {.experts = 3, .top_k = top_k, .hidden = 1312, .inter = 544}, .tokens = 1};
    check(setup.in({top_k == 3 ? Format::nvfp4 : Format::mxfp4, InputFormat::plain}));
  }
}

// Too long for a block to hold eight of, so an expert's tokens take more tiles.
TEST_P(FewTokens, LongRows) {
  leave_out("simt");
  for (const int hidden : {7168, 20000, 40000}) {
    check({.layer = {.experts = 2, .top_k = 1, .hidden = hidden, .inter = 48}, .tokens = 11});
  }
}

// The other layer keeps a few multiprocessors for long, so some blocks cannot start until others have ended.
TEST_P(FewTokens, BesideAnotherStreamsKernel) {
  const LayerData other({.layer = {.experts = 1, .top_k = 1, .hidden = 1 << 18, .inter = 128}, .tokens = 1},
                        device());
  const Plan other_plan(other.spec(), device(), {.max_tokens = 1, .tactic = "sm80.narrow"});
  const Region other_workspace(device(), other_plan.workspace_bytes());
  // Latecomers must not read an x that the others have overwritten.
  const LayerData inputs =
      LayerData::drawn({.layer = {.experts = 8, .top_k = 4, .hidden = 1024, .inter = 1056},
                        .tokens = 2,
                        .output = Output::over_x});
  const Expected expected = expected_of(inputs);
  LayerData data = inputs.copy_on(device());
  judge_tactics(data, [&](const Plan& plan) {
    Region workspace(device(), plan.workspace_bytes());
    workspace.poison(kNanPoison);
    data.reset_output(kNanPoison);
    run_side_by_side(
        [&](void* stream) {
          other_plan.run(other.weights(), other.batch(),
                         {.workspace = other_workspace.data(), .stream = stream});
        },
        [&](void* stream) {
          plan.run(data.weights(), data.batch(), {.workspace = workspace.data(), .stream = stream});
        });
    return fault_in_output(data, expected);
  });
}

// Strands of one, two and four pieces to a stage, in several rounds, with rows that end within a piece.
TEST_P(FewTokens, StrandsGiveTheBitsOfSm90) {
  if (!runs_hopper_code()) GTEST_SKIP() << "it needs Hopper's code";
  const std::vector<Activation> activations = all_activations();
  const std::pair<Scheme, DType> kinds[] = {{{Format::bf16, InputFormat::plain}, DType::bf16},
                                            {{Format::fp16, InputFormat::plain}, DType::fp16},
                                            {{Format::fp8, InputFormat::fp8_block}, DType::bf16},
                                            {{Format::fp8, InputFormat::fp8_block_e8m0}, DType::fp16},
                                            {{Format::fp8_channel, InputFormat::fp8_token}, DType::bf16},
                                            {{Format::fp8_channel, InputFormat::fp8_block}, DType::bf16},
                                            {{Format::fp8_tensor, InputFormat::fp8_static}, DType::bf16},
                                            {{Format::fp8, InputFormat::fp8_token}, DType::fp16},
                                            {{Format::mxfp4, InputFormat::plain}, DType::bf16},
                                            {{Format::nvfp4, InputFormat::plain}, DType::bf16},
                                            {{Format::nvfp4, InputFormat::plain}, DType::fp16},
                                            {{Format::fp8, InputFormat::plain}, DType::bf16},
                                            {{Format::fp8_channel, InputFormat::plain}, DType::fp16},
                                            {{Format::fp8_tensor, InputFormat::plain}, DType::bf16},
                                            {{Format::mxfp8, InputFormat::plain}, DType::bf16}};
  const LayerCase setups[] = {
      {.layer = {.experts = 3, .top_k = 2, .hidden = 1696, .inter = 288},
       .tokens = 1,
       .biases = Biases::both},
      {.layer = {.experts = 3, .top_k = 8, .hidden = 2336, .inter = 352, .identity_ids = {3, 1}},
       .tokens = 4,
       .routes = Routes::scattered,
       .output = Output::with_addend},
      {.layer = {.experts = 2, .top_k = 7, .hidden = 160, .inter = 1120, .weight_on_input = true},
       .tokens = 3}};
  std::size_t turn = 0;
  for (const auto& [scheme, io_type] : kinds) {
    for (LayerCase setup : setups) {
      setup.layer.activation = activations[turn++ % activations.size()];
      setup.quantized.one_transform = setup.tokens == 3;
      LayerData data = LayerData::drawn(setup.in(scheme, io_type), device());
      EXPECT_TRUE(output_of("decode.strand", data) == output_of("sm90", data)) << data.setup.describe();
    }
  }
}

// sm90 converts its sums every 128, 256 and 128 inputs here, and with the last grid never.
TEST_P(FewTokens, StrandsOfIntegersGiveTheBitsOfSm90) {
  if (!runs_hopper_code()) GTEST_SKIP() << "it needs Hopper's code";
  const LayerCase setup{
      .layer = {.experts = 3, .top_k = 3, .hidden = 1696, .inter = 608}, .tokens = 2, .biases = Biases::both};
  for (const Format format : {Format::int4, Format::int8}) {
    for (const DType type : {DType::bf16, DType::fp16}) {
      for (const ScaleGrid& grid : {ScaleGrid{1, 128}, ScaleGrid{1, 256}, ScaleGrid{1, 384, 0, 256},
                                    ScaleGrid{1, ScaleGrid::kWhole}}) {
        LayerCase integers = setup.in({format, InputFormat::plain}, type);
        integers.quantized = {
            .grid = grid, .scale_type = type, .zero_points = format == Format::int4 && type == DType::fp16};
        LayerData data = LayerData::drawn(integers, device());
        EXPECT_TRUE(output_of("decode.strand", data) == output_of("sm90", data)) << integers.describe();
      }
    }
  }
}

// sm80's parts start within a group of scales, and a tile has from 1 to 16 rows.
TEST_P(FewTokens, DepthsThatBlocksSplit) {
  leave_out("simt");
  for (const int tokens : {1, 19}) {
    const LayerCase setup{.layer = {.experts = 2, .top_k = 2, .hidden = 4384, .inter = 1056},
                          .tokens = tokens,
                          .routes = tokens == 1 ? Routes::uniform : Routes::scattered,
                          .biases = Biases::both};
    LayerCase transposed = setup;
    transposed.layout = kStoredLayouts[3];
    check(transposed);
    check(setup.in({Format::fp8, InputFormat::fp8_block}));
    check(setup.in({Format::fp8_channel, InputFormat::fp8_token}));
    LayerCase int4 = setup.in({Format::int4, InputFormat::plain});
    int4.quantized = {.grid = ScaleGrid{1, 96, 0, 32}, .zero_points = true};
    check(int4);
  }
}

TEST_P(FewTokens, TheCostModelTakesDecodeOnlyWhileStartingUpMatters) {
  if (!runs_hopper_code()) GTEST_SKIP() << "it needs Hopper's code";
  LayerCase setup{.layer = {.experts = 64, .top_k = 8, .hidden = 2048, .inter = 768}, .tokens = 1};
  EXPECT_EQ(choice_for(setup), "decode.strand");
  EXPECT_EQ(choice_for(setup, {.batch_invariant = true}), "decode.strand");
  const LayerCase four_bits = setup.in({Format::mxfp4, InputFormat::plain});
  EXPECT_EQ(choice_for(four_bits), "decode.strand_split (mxfp4 as bf16)");
  EXPECT_EQ(choice_for(four_bits, {.batch_invariant = true}), "decode.strand (mxfp4 as bf16)");
  setup.tokens = 8;
  EXPECT_TRUE(choice_for(setup).starts_with("sm90."));
  EXPECT_EQ(choice_for(setup, {.tactic = "decode"}), "decode.split");
  // A small shard gets few of those tokens.
  EXPECT_EQ(choice_for(setup, {.total_experts = 1024}), "decode.split");
  EXPECT_TRUE(choice_for(setup, {.total_experts = 1024, .batch_invariant = true}).starts_with("sm90."));
}

MOEKIT_TEST_ON(FewTokens, Device::cuda());

}  // namespace
}  // namespace moekit::test
