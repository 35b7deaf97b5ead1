// The kernels for many tokens keep a block busy with piece after piece, and cut an expert's rows among tiles,
// pairs of blocks and blocks of 64.
#include "support/conformance.h"

namespace moekit::test {
namespace {

class ManyTokens : public ConformanceTest {};

constexpr Scheme kFp8Blocks{Format::fp8, InputFormat::fp8_block};

TEST_P(ManyTokens, EveryRowCountOfAnExpert) {
  constexpr int kExperts = 400;
  check({.layer = {.experts = kExperts, .top_k = 1, .hidden = 16, .inter = 8},
         .tokens = kExperts * (kExperts - 1) / 2,
         .routes = Routes::staircase,
         .chunk_tokens = kExperts * kExperts});
}

TEST_P(ManyTokens, MoreTilesThanMultiprocessors) {
  LayerCase setup{.layer = {.experts = 300, .top_k = 2, .hidden = 264, .inter = 136},
                  .tokens = 600,
                  .routes = Routes::scattered};
  for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[3]}) {
    setup.layout = layout;
    check(setup);
  }
  setup.layer.hidden = 272;
  setup.layer.inter = 144;
  setup.layout = kSeparateLayout;
  check(setup.in(kFp8Blocks));
}

TEST_P(ManyTokens, Fp8BlocksAtEachEdgeOfATile) {
  LayerCase setup{.layer = {.experts = 2, .top_k = 1, .hidden = 144, .inter = 144},
                  .routes = Routes::one_expert};
  for (const int tokens : {63, 64, 65, 128, 129, 192, 193, 256, 257, 385}) {
    setup.tokens = tokens;
    check(setup.in(kFp8Blocks));
  }
}

TEST_P(ManyTokens, Fp8BlocksOverSeveralRunsOfScales) {
  LayerCase setup{.layer = {.experts = 2, .top_k = 1, .hidden = 1168, .inter = 528}, .tokens = 140};
  check(setup.in(kFp8Blocks, DType::fp16));
  setup.layer.activation = {.kind = Activation::Kind::clamped_swiglu, .alpha = 1.702F, .beta = 1, .limit = 7};
  setup.spread = kClampingSpread;
  check(setup.in({Format::fp8, InputFormat::fp8_block_e8m0}));
}

TEST_P(ManyTokens, Fp8BlocksOfWideExperts) {
  const LayerCase setup{.layer = {.experts = 2, .top_k = 2, .hidden = 144, .inter = 2064},
                        .tokens = 300,
                        .routes = Routes::scattered};
  check(setup.in(kFp8Blocks));
}

// TMA faults on a tensor that starts in unmapped memory, whatever it reads. These rows are long enough to put
// a start that lies some hundred rows early outside the workspace's own allocation.
TEST_P(ManyTokens, AWorkspaceWithNothingBeforeIt) {
  check({.layer = {.experts = 1, .top_k = 1, .hidden = 8, .inter = 32768},
         .tokens = 64,
         .fence = Fence::allocation});
}

MOEKIT_TEST_ON_EVERY_DEVICE(ManyTokens);

}  // namespace
}  // namespace moekit::test
