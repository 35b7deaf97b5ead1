// With rows that would crowd L2, GEMM 2 goes in stripes of columns and the combine runs beside it. Each of
// these layers has over 10 MB of rows.
#include "support/conformance.h"

namespace moekit::test {
namespace {

class Stripes : public ConformanceTest {
 protected:
  Stripes() { leave_out("simt"); }
};

// Only rows of whole cache lines are discarded.
TEST_P(Stripes, TheLastOneMayBeNarrow) {
  for (const int hidden : {2112, 2056}) {
    check({.layer = {.experts = 8, .top_k = 9, .hidden = hidden, .inter = 16}, .tokens = 333});
  }
}

TEST_P(Stripes, YMayOverwriteXOrTheAddend) {
  LayerCase setup{.layer = {.experts = 8, .top_k = 4, .hidden = 2304, .inter = 16, .identity_ids = {8, 3}},
                  .tokens = 701,
                  .routes = Routes::scattered};
  for (const Output output : {Output::over_x, Output::over_addend}) {
    setup.output = output;
    check(setup);
  }
}

TEST_P(Stripes, WithNoLiveSlot) {
  check({.layer = {.experts = 8, .top_k = 4, .hidden = 2304, .inter = 16},
         .tokens = 700,
         .routes = Routes::none});
}

TEST_P(Stripes, QuantisedWeights) {
  const LayerCase setup{.layer = {.experts = 4, .top_k = 4, .hidden = 2304, .inter = 32}, .tokens = 700};
  check(setup.in({Format::fp8, InputFormat::fp8_block}));
  check(setup.in({Format::mxfp4, InputFormat::plain}));
}

// Experts with so few rows make `medium` leave multiprocessors to the combine.
TEST_P(Stripes, ManyExperts) {
  check({.layer = {.experts = 300, .top_k = 4, .hidden = 2112, .inter = 32}, .tokens = 700});
}

// Here each GEMM has a launch of its own.
TEST_P(Stripes, MixedLayouts) {
  check({.layer = {.experts = 8, .top_k = 4, .hidden = 2304, .inter = 16},
         .tokens = 700,
         .layout = {.name = "down transposed", .down_transposed = true}});
}

MOEKIT_TEST_ON(Stripes, Device::cuda());

}  // namespace
}  // namespace moekit::test
