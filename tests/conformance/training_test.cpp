#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "moekit/error.h"
#include "support/device_test.h"
#include "support/training_faults.h"

namespace moekit::test {
namespace {

constexpr LayerFields kLayer{.experts = 5, .top_k = 2, .hidden = 136, .inter = 72};
// Whole blocks of every format, and enough codes that one flipped by a last bit stays within the limit.
constexpr LayerFields kBlockLayer{.experts = 3, .top_k = 2, .hidden = 256, .inter = 256};

// MOEKIT_TEST_TRACE=1 prints each run before it starts.
class Training : public DeviceTest {
 protected:
  // Only sm90 takes adapters as further inputs, and in the forward pass only beside plain weights.
  static Rounding rounding_of(const TrainingData& host, const std::string& kernels) {
    if (!on_gpu()) return Rounding::as_kernels;
    if (!host.adapters().given()) return Rounding::g;
    if (kernels.find(" + sm90.") == std::string::npos) return Rounding::backward_sum;
    const bool extends = kernels.starts_with("sm90.") && !is_quantized(host.setup.call.layer.format);
    return extends ? Rounding::g : Rounding::forward_term;
  }

  void check(const TrainingCase& setup, const std::vector<std::string>& tactics = {""}) {
    const TrainingData host = TrainingData::drawn(setup);
    std::map<Rounding, Passes> known;
    const auto expected = [&](const std::string& kernels) -> const Passes& {
      const Rounding rounding = rounding_of(host, kernels);
      if (!known.contains(rounding)) known[rounding] = reference_passes(host, values_of(host), rounding);
      return known[rounding];
    };
    for (const std::string& tactic : tactics) check_tactic(host, expected, tactic);
  }

  void check_every_tactic(const TrainingCase& setup) {
    std::vector<std::string> tactics;
    for (const TacticInfo& tactic : list_tactics(TrainingData::drawn(setup).layer.spec(), device())) {
      if (!tactic.refusal) tactics.push_back(tactic.name);
    }
    check(setup, tactics);
  }

  void check_tactic(const TrainingData& host, const Expectation& expected, const std::string& tactic) {
    const TrainingCase& setup = host.setup;
    if (std::getenv("MOEKIT_TEST_TRACE") != nullptr) fmt::print(stderr, "{} {}\n", tactic, setup.describe());
    const LayerSpec spec = host.layer.spec();
    try {
      const TrainingPlan plan(spec, device(),
                              {.max_tokens = setup.call.tokens,
                               .max_rank = std::max(setup.gate_up_rank, setup.down_rank),
                               .tactic = tactic});
      const Plan inference(spec, device(), {.max_tokens = setup.call.tokens, .tactic = tactic});
      const TrainingRun run = run_training(plan, inference, host, expected);
      ++runs_[run.kernels];
      if (!run.faults.empty())
        ADD_FAILURE() << setup.describe() << "\n  " << run.kernels << "\n" << run.faults;
    } catch (const Unsupported& refusal) {
      // One tactic may refuse a layout, but the automatic choice must train everything here.
      if (tactic.empty()) ADD_FAILURE() << setup.describe() << "\n  " << refusal.what();
      ++runs_[fmt::format("refused: {}", refusal.what())];
    }
  }

  void TearDown() override {
    for (const auto& [kernels, count] : runs_) fmt::print("  {}× {}\n", count, kernels);
  }

 private:
  std::map<std::string, int> runs_;
};

LayerFields with(LayerFields layer, Format format) {
  layer.format = format;
  return layer;
}

TEST_P(Training, EveryActivation) {
  for (const Format format : {Format::bf16, Format::fp32}) {
    for (const Activation& activation : all_activations()) {
      LayerCase call{
          .layer = with(kLayer, format), .tokens = 21, .biases = Biases::both, .spread = kClampingSpread};
      call.layer.activation = activation;
      check({call});
    }
  }
}

TEST_P(Training, EveryFormatAndLayout) {
  for (const Format format : plain_formats()) {
    for (const Layout& layout : all_layouts())
      check({{.layer = with(kLayer, format), .tokens = 37, .layout = layout, .biases = Biases::both}});
  }
}

TEST_P(Training, EveryTacticSaves) {
  for (const Layout& layout : kStoredLayouts) {
    const LayerCase call{.layer = kLayer, .tokens = layout.interleaved ? 3 : 90, .layout = layout};
    check_every_tactic({call});
    check_every_tactic({.call = call, .gate_up_rank = 8, .down_rank = 8});
  }
  LayerCase ungated{.layer = kLayer, .tokens = 40, .biases = Biases::both};
  ungated.layer.activation = {.kind = Activation::Kind::relu2};
  check_every_tactic({ungated});
  const LayerCase call{.layer = kBlockLayer, .tokens = 12};
  check_every_tactic({call.in({Format::fp8, InputFormat::fp8_block})});
  check_every_tactic({call.in({Format::mxfp4, InputFormat::plain})});
}

TEST_P(Training, Biases) {
  for (const Biases biases : {Biases::none, Biases::gate_up, Biases::down})
    check({{.layer = kLayer, .tokens = 19, .biases = biases}});
}

TEST_P(Training, IdleExpertsGetZeros) {
  for (const Routes routes : {Routes::one_expert, Routes::staircase, Routes::skewed, Routes::none}) {
    check({.call = {.layer = kLayer, .tokens = 5, .routes = routes, .biases = Biases::both},
           .gate_up_rank = 8,
           .down_rank = 8});
  }
}

TEST_P(Training, NoTokens) {
  check({.call = {.layer = kLayer, .tokens = 0, .biases = Biases::both}, .gate_up_rank = 8, .down_rank = 8});
}

TEST_P(Training, ShardsDeadSlotsAndIdentityIds) {
  for (const bool weight_on_input : {false, true}) {
    for (const int rank : {0, 8}) {
      LayerCase call{.layer = kLayer,
                     .tokens = 45,
                     .routes = Routes::scattered,
                     .biases = Biases::both,
                     .output = rank == 0 ? Output::with_addend : Output::over_addend,
                     .id_type = weight_on_input ? DType::int32 : DType::int64};
      call.layer.top_k = 4;
      call.layer.first_expert = 10;
      call.layer.identity_ids = {20, 2};
      call.layer.weight_on_input = weight_on_input;
      check({.call = call, .gate_up_rank = rank, .down_rank = rank});
    }
  }
}

TEST_P(Training, RepeatedIdsAndTypesOfRoutingWeights) {
  for (const DType type : {DType::fp16, DType::bf16}) {
    check({{.layer = {.experts = 2, .top_k = 5, .hidden = 64, .inter = 32},
            .tokens = 11,
            .topk_weight_type = type}});
  }
}

TEST_P(Training, OddSizes) {
  for (const auto& [hidden, inter] : {std::pair{33, 17}, {1025, 33}, {40, 1031}, {1, 1}, {7, 3}}) {
    const int rank = hidden < 8 ? 0 : 3;
    check({.call = {.layer = {.experts = 3, .top_k = 2, .hidden = hidden, .inter = inter},
                    .tokens = 23,
                    .biases = Biases::both},
           .gate_up_rank = rank,
           .down_rank = rank});
  }
}

TEST_P(Training, PaddedAndMisalignedTensors) {
  for (const Spacing spacing : {Spacing::padded, Spacing::misaligned}) {
    for (const int rank : {0, 8}) {
      check({.call = {.layer = kLayer,
                      .tokens = 29,
                      .biases = Biases::both,
                      .weight_spacing = spacing,
                      .batch_spacing = spacing},
             .gate_up_rank = rank,
             .down_rank = rank});
    }
  }
}

TEST_P(Training, LongExperts) {
  check({.call = {.layer = {.experts = 2, .top_k = 1, .hidden = 72, .inter = 64},
                  .tokens = 2100,
                  .routes = Routes::one_expert,
                  .biases = Biases::both},
         .gate_up_rank = 8,
         .down_rank = 8});
  check({{.layer = {.experts = 70, .top_k = 8, .hidden = 32, .inter = 16},
          .tokens = 600,
          .routes = Routes::staircase}});
}

TEST_P(Training, SeveralTiles) {
  for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[3]}) {
    check({{.layer = {.experts = 3, .top_k = 2, .hidden = 392, .inter = 264},
            .tokens = 260,
            .routes = Routes::skewed,
            .layout = layout}});
  }
}

TEST_P(Training, EachGradientAlone) {
  for (const bool weight_on_input : {false, true}) {
    TrainingCase setup{
        .call = {.layer = kLayer, .tokens = 13, .biases = Biases::both}, .gate_up_rank = 8, .down_rank = 4};
    setup.call.layer.weight_on_input = weight_on_input;
    // The last asks for none.
    for (int part = 0; part <= kParts; ++part) {
      setup.wanted = 1ULL << part;
      check(setup);
    }
  }
}

TEST_P(Training, AdapterRanks) {
  for (const auto& [gate_up, down] : {std::pair{1, 2}, {4, 0}, {0, 16}, {32, 32}, {72, 130}}) {
    for (const Format format : plain_formats()) {
      check({.call = {.layer = with(kLayer, format), .tokens = 60},
             .gate_up_rank = gate_up,
             .down_rank = down});
    }
  }
}

TEST_P(Training, AdapterLayouts) {
  for (const Layout& layout : kStoredLayouts) {
    for (const char* activation : {"swiglu", "relu2"}) {
      TrainingCase setup{.call = {.layer = kLayer, .tokens = 30, .layout = layout, .biases = Biases::both},
                         .gate_up_rank = 4,
                         .down_rank = 8,
                         .experts_last = layout.up_transposed};
      setup.call.layer.activation = Activation::parse(activation);
      check(setup);
    }
  }
}

TEST_P(Training, FrozenQuantisedExperts) {
  int turn = 0;
  for (const Scheme& scheme : all_schemes()) {
    // With 4-bit inputs, one flipped code moves a row past any useful limit.
    if (scheme.input_format == InputFormat::mxfp4 || scheme.input_format == InputFormat::nvfp4) continue;
    const LayerCase call{.layer = kBlockLayer, .tokens = ++turn % 2 == 0 ? 4 : 40, .biases = Biases::both};
    const int rank = scheme.input_format == InputFormat::plain || turn % 3 == 0 ? 8 : 0;
    check({.call = call.in(scheme, turn % 4 == 0 ? DType::fp16 : DType::bf16),
           .gate_up_rank = rank,
           .down_rank = rank});
  }
}

TEST_P(Training, QuantisedLayoutsAndGrids) {
  const LayerCase ragged{.layer = {.experts = 3, .top_k = 2, .hidden = 288, .inter = 160}, .tokens = 25};
  for (const Format format : {Format::fp8, Format::mxfp4, Format::nvfp4, Format::int4}) {
    for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[2], kSeparateLayout}) {
      LayerCase call = ragged.in({format, InputFormat::plain});
      call.layout = layout;
      call.quantized.zero_points = format == Format::int4 && layout.separate;
      if (layout.separate && format == Format::fp8) call.quantized.grid = {128, 128, 64, 32};
      if (layout.separate && format == Format::int4) call.quantized.grid = {.rows = 1, .columns = 32};
      check({call});
    }
  }
  const LayerCase odd{.layer = {.experts = 2, .top_k = 2, .hidden = 289, .inter = 33}, .tokens = 9};
  check({odd.in({Format::int4, InputFormat::plain}, DType::fp32)});
}

// Each multiprocessor goes round its queue of weight tiles, among which are empty ones.
TEST_P(Training, ThousandsOfExperts) {
  check({{.layer = {.experts = 4096, .top_k = 4, .hidden = 16, .inter = 8},
          .tokens = 4000,
          .biases = Biases::down}});
}

TEST_P(Training, EveryBackEndTakesWideTiles) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU has one back end";
  for (const Format format : {Format::bf16, Format::fp16}) {
    check({.call = {.layer = {.experts = 2, .top_k = 1, .hidden = 520, .inter = 256, .format = format},
                    .tokens = 700},
           .gate_up_rank = 40,
           .down_rank = 6},
          {"", "sm80", "simt"});
  }
}

// On Hopper, the product with the down weights then ends in the activation's derivative.
TEST_P(Training, ManyRowsWithRaggedColumns) {
  const LayerCase call{.layer = {.experts = 2, .top_k = 2, .hidden = 40, .inter = 392}, .tokens = 400};
  for (const Layout& layout : kStoredLayouts) {
    LayerCase stored = call;
    stored.layout = layout;
    check({.call = stored, .gate_up_rank = 16, .down_rank = 72});
  }
  check({.call = call, .wanted = 1ULL << kTopkWeights});
  check({.call = call.in({Format::int8, InputFormat::plain}), .gate_up_rank = 4, .down_rank = 4});
}

// From 8192 slots on, the adapters' kernels take longer runs of rows.
TEST_P(Training, AdaptersOnManySlots) {
  for (const int rank : {4, 24}) {
    check({.call = {.layer = {.experts = 3, .top_k = 3, .hidden = 72, .inter = 16},
                    .tokens = 2800,
                    .routes = Routes::skewed},
           .gate_up_rank = rank,
           .down_rank = rank});
  }
}

// Gate and up lie apart, and are too large to be copied side by side all at once.
TEST_P(Training, WeightsAreCopiedInGroups) {
  if (!on_gpu()) GTEST_SKIP() << "the CPU copies no weights";
  check({.call = {.layer = {.experts = 35, .top_k = 2, .hidden = 1024, .inter = 512},
                  .tokens = 40,
                  .layout = kSeparateLayout},
         .gate_up_rank = 8,
         .wanted = 1ULL << kX});
}

// For compute-sanitizer and AddressSanitizer.
TEST_P(Training, SmallWithoutGuardBytes) {
  const LayerCase call{.layer = {.experts = 3, .top_k = 2, .hidden = 96, .inter = 32},
                       .tokens = 7,
                       .routes = Routes::scattered,
                       .biases = Biases::both,
                       .fence = Fence::allocation};
  check({.call = call, .gate_up_rank = 4, .down_rank = 8});
  check({call.in({Format::mxfp4, InputFormat::plain})});
}

MOEKIT_TEST_ON_EVERY_DEVICE(Training);

}  // namespace
}  // namespace moekit::test
