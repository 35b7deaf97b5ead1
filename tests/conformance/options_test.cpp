#include "layer/integer.h"
#include "support/conformance.h"

namespace moekit::test {
namespace {

constexpr LayerFields kLayer{.experts = 6, .top_k = 3, .hidden = 136, .inter = 72};

class Options : public ConformanceTest {
 protected:
  // Few and many tokens take different kernels. The quantised formats take turns.
  void check_in_every_format(LayerCase setup, std::initializer_list<int> token_counts = {3, 90}) {
    for (const int tokens : token_counts) {
      setup.tokens = tokens;
      for (const Format format : plain_formats()) {
        setup.layer.format = format;
        check(setup);
      }
      // The fast kernels want rows of 8-bit weights to be multiples of 16 bytes.
      LayerCase wider = setup;
      wider.layer.hidden = round_up(setup.layer.hidden, 16);
      wider.layer.inter = round_up(setup.layer.inter, 16);
      check_in_next_scheme(wider);
      check_in_next_scheme(wider);
    }
  }
};

TEST_P(Options, Activations) {
  for (const Activation& activation : all_activations()) {
    LayerCase setup{.layer = kLayer};
    setup.layer.activation = activation;
    check_in_every_format(setup, {19});
    setup.spread = kClampingSpread;
    setup.biases = Biases::both;
    check_in_every_format(setup, {19});
  }
}

TEST_P(Options, LayoutsByGateByBiasesByWeightOnInput) {
  for (const Layout& layout : all_layouts()) {
    for (const char* activation : {"clamped_swiglu:alpha=1.702,beta=1,limit=7", "relu2"}) {
      for (const Biases biases : {Biases::none, Biases::both}) {
        for (const bool weight_on_input : {false, true}) {
          LayerCase setup{.layer = kLayer, .layout = layout, .biases = biases, .spread = kClampingSpread};
          setup.layer.activation = Activation::parse(activation);
          setup.layer.weight_on_input = weight_on_input;
          check_in_every_format(setup, {weight_on_input == (biases == Biases::none) ? 3 : 45});
        }
      }
    }
  }
}

TEST_P(Options, OneBiasAlone) {
  for (const Biases biases : {Biases::gate_up, Biases::down}) {
    check_in_every_format({.layer = kLayer, .biases = biases});
  }
}

TEST_P(Options, PaddedAndMisalignedWeights) {
  for (const Layout& layout : all_layouts()) {
    for (const Spacing spacing : {Spacing::padded, Spacing::misaligned}) {
      check_in_every_format(
          {.layer = kLayer, .layout = layout, .biases = Biases::both, .weight_spacing = spacing}, {19});
    }
  }
}

TEST_P(Options, AddendsAndAliasesBySpacing) {
  for (const Output output : {Output::plain, Output::with_addend, Output::over_addend, Output::over_x}) {
    for (const Spacing spacing : {Spacing::packed, Spacing::padded, Spacing::misaligned}) {
      check_in_every_format({.layer = kLayer, .output = output, .batch_spacing = spacing});
    }
  }
}

TEST_P(Options, TypesOfIdsAndWeights) {
  for (const DType weight_type : {DType::fp32, DType::fp16, DType::bf16}) {
    LayerCase setup{.layer = kLayer, .id_type = DType::int64, .topk_weight_type = weight_type};
    check_in_every_format(setup, {3});
    setup.layer.weight_on_input = true;
    check_in_every_format(setup, {90});
  }
}

TEST_P(Options, AllTokensOnOneExpert) {
  for (const int top_k : {1, 3}) {
    LayerCase setup{.layer = kLayer, .routes = Routes::one_expert};
    setup.layer.top_k = top_k;
    check_in_every_format(setup, {1, 73, 600});
  }
}

TEST_P(Options, SkewedRouting) {
  check_in_every_format(
      {.layer = {.experts = 64, .top_k = 2, .hidden = 72, .inter = 40}, .routes = Routes::skewed},
      {64, 1500});
}

TEST_P(Options, IdsOutsideTheShardAddNothing) {
  for (const int first_expert : {0, 18}) {
    for (const DType id_type : {DType::int32, DType::int64}) {
      LayerCase setup{
          .layer = kLayer, .routes = Routes::scattered, .biases = Biases::both, .id_type = id_type};
      setup.layer.first_expert = first_expert;
      check_in_every_format(setup);
    }
  }
  check({.layer = {.experts = 9, .top_k = 8, .hidden = 24, .inter = 16, .first_expert = 9},
         .tokens = 3000,
         .routes = Routes::scattered});
}

TEST_P(Options, NoLiveSlot) {
  for (const Output output : {Output::plain, Output::with_addend}) {
    check_in_every_format(
        {.layer = kLayer, .routes = Routes::none, .biases = Biases::both, .output = output});
  }
}

TEST_P(Options, IdentityIds) {
  for (const Output output : {Output::plain, Output::over_x}) {
    for (const bool weight_on_input : {false, true}) {
      LayerCase setup{.layer = kLayer, .routes = Routes::scattered, .output = output};
      setup.layer.first_expert = weight_on_input ? 6 : 0;
      setup.layer.identity_ids = {weight_on_input ? 24 : 6, 3};
      setup.layer.weight_on_input = weight_on_input;
      check_in_every_format(setup);
    }
  }
}

TEST_P(Options, Chunks) {
  for (const Output output : {Output::with_addend, Output::over_x}) {
    check_in_every_format({.layer = kLayer, .output = output, .chunk_tokens = 1}, {5});
    check_in_every_format({.layer = kLayer, .output = output, .chunk_tokens = 32}, {33, 101});
  }
  check({.layer = {.experts = 8, .top_k = 2, .hidden = 24, .inter = 16},
         .tokens = 2 * kDefaultChunkTokens + 3});
}

MOEKIT_TEST_ON_EVERY_DEVICE(Options);

// Guards Options.Activations: a kernel that dropped a parameter must fail there.
TEST(ConformanceInputs, EveryParameterOfAnActivationChangesTheAnswer) {
  using Field = float Activation::*;
  for (const Activation& activation : all_activations()) {
    LayerCase setup{.layer = kLayer, .tokens = 19, .biases = Biases::both, .spread = kClampingSpread};
    setup.layer.activation = activation;
    LayerData data = LayerData::drawn(setup);
    data.y.assign(expected_of(data).rows);
    for (const Field field : {&Activation::alpha, &Activation::beta, &Activation::limit,
                              &Activation::gate_cap, &Activation::up_cap}) {
      const float unset = Activation{}.*field;
      if (activation.*field == unset) continue;
      data.setup.layer.activation = activation;
      data.setup.layer.activation.*field = std::min(unset, 1e9F);
      EXPECT_NE(fault_in_output(data, expected_of(data)), "") << data.setup.layer.activation.name();
    }
  }
}

}  // namespace
}  // namespace moekit::test
