#include "support/conformance.h"

// A few quick cases that reach every path, for compute-sanitizer and AddressSanitizer.
namespace moekit::test {
namespace {

class Small : public ConformanceTest {
 protected:
  void check_unguarded(LayerCase setup) {
    setup.fence = Fence::allocation;
    check(setup);
  }
};

TEST_P(Small, StoredLayouts) {
  for (const Layout& layout : kStoredLayouts) {
    check_unguarded({.layer = {.experts = 4, .top_k = 2, .hidden = 136, .inter = 72},
                     .tokens = layout.interleaved ? 3 : 73,
                     .layout = layout,
                     .biases = Biases::both});
  }
}

TEST_P(Small, Formats) {
  for (const Format format : plain_formats()) {
    check_unguarded({.layer = {.experts = 10,
                               .top_k = 3,
                               .hidden = 72,
                               .inter = 40,
                               .activation = {.kind = Activation::Kind::relu2},
                               .format = format},
                     .tokens = 1});
  }
}

TEST_P(Small, QuantisedFormats) {
  using enum InputFormat;
  LayerCase setup{.layer = {.experts = 3, .top_k = 2, .hidden = 160, .inter = 96}, .biases = Biases::both};
  for (const Scheme& scheme : std::vector<Scheme>{{Format::fp8, fp8_block},
                                                  {Format::fp8_tensor, fp8_static},
                                                  {Format::fp8_channel, fp8_token},
                                                  {Format::mxfp8, mxfp8},
                                                  {Format::mxfp4, plain},
                                                  {Format::nvfp4, nvfp4},
                                                  {Format::int8, plain}}) {
    setup.tokens = setup.tokens == 3 ? 37 : 3;
    check_unguarded(setup.in(scheme));
  }
  setup.layer.transforms_inputs = true;
  setup.quantized = {.zero_points = true, .order = true, .pre_scale = DType::fp16};
  check_unguarded(setup.in({Format::int4, plain}, DType::fp16));
}

TEST_P(Small, OddWidths) {
  check_unguarded({.layer = {.experts = 3, .top_k = 2, .hidden = 33, .inter = 17}, .tokens = 19});
  check_unguarded({.layer = {.experts = 1, .top_k = 1, .hidden = 1, .inter = 1}, .tokens = 2});
}

TEST_P(Small, ShardWithIdentityIdsAndAddend) {
  check_unguarded({.layer = {.experts = 4,
                             .top_k = 8,
                             .hidden = 40,
                             .inter = 24,
                             .first_expert = 4,
                             .identity_ids = {16, 2},
                             .weight_on_input = true},
                   .tokens = 15,
                   .routes = Routes::scattered,
                   .output = Output::over_addend,
                   .id_type = DType::int64,
                   .chunk_tokens = 8});
}

TEST_P(Small, SeveralTokenTiles) {
  check_unguarded({.layer = {.experts = 2, .top_k = 1, .hidden = 264, .inter = 136},
                   .tokens = 330,
                   .routes = Routes::one_expert});
}

TEST_P(Small, ManySlots) {
  check_unguarded({.layer = {.experts = 20, .top_k = 16, .hidden = 16, .inter = 16}, .tokens = 600});
}

MOEKIT_TEST_ON_EVERY_DEVICE(Small);

}  // namespace
}  // namespace moekit::test
