#include "support/conformance.h"

namespace moekit::test {
namespace {

class Sizes : public ConformanceTest {
 protected:
  void check_grid(std::initializer_list<int> expert_counts, Format format) {
    for (const int experts : expert_counts) {
      for (const int top_k : {1, 2, 3, 8, 16}) {
        for (const int tokens : {0, 1, 2, 8, 15, 19, 64, 73, 256}) {
          check({.layer = {.experts = experts, .top_k = top_k, .hidden = 40, .inter = 24, .format = format},
                 .tokens = tokens});
        }
      }
    }
  }

  void check_widths(std::initializer_list<std::pair<int, int>> widths,
                    std::initializer_list<int> token_counts) {
    for (const auto& [hidden, inter] : widths) {
      for (const int tokens : token_counts) {
        LayerCase setup{.layer = {.experts = 5, .top_k = 2, .hidden = hidden, .inter = inter},
                        .tokens = tokens,
                        .biases = Biases::both};
        for (const Format format : all_formats()) {
          setup.layer.format = format;
          check(setup);
        }
        for (int turn = 0; turn < 4; ++turn) check_in_next_scheme(setup);
      }
    }
  }
};

TEST_P(Sizes, TokensByTopKWithFewExperts) {
  for (const Format format : plain_formats()) check_grid({4, 10}, format);
}

TEST_P(Sizes, TokensByTopKWithQuantisedWeights) {
  for (const int experts : {4, 10, 512}) {
    for (const int top_k : {1, 2, 3, 8, 16}) {
      for (const int tokens : {0, 1, 2, 8, 15, 19, 64, 73, 256}) {
        check_in_next_scheme(
            {.layer = {.experts = experts, .top_k = top_k, .hidden = 48, .inter = 32}, .tokens = tokens});
      }
    }
  }
}

TEST_P(Sizes, TokensByTopKWithManyExperts) { check_grid({512, 896}, Format::bf16); }

TEST_P(Sizes, MostExpertsAndMostSlots) {
  for (const Format format : {Format::fp32, Format::fp16, Format::bf16, Format::fp8, Format::int4}) {
    for (const int tokens : {1, 7, 300}) {
      check(
          {.layer = {.experts = kMaxExperts, .top_k = kMaxTopK, .hidden = 16, .inter = 16, .format = format},
           .tokens = tokens});
    }
  }
}

TEST_P(Sizes, TinyWidths) { check_widths({{1, 1}, {1, 9}, {2, 3}, {7, 1}, {8, 8}, {16, 8}}, {1, 19}); }

TEST_P(Sizes, OddWidths) { check_widths({{33, 17}, {1025, 33}, {64, 129}, {127, 64}, {100, 36}}, {1, 73}); }

TEST_P(Sizes, MultiplesOf8ButNotOf64) {
  check_widths({{8, 72}, {56, 16}, {72, 120}, {136, 200}, {264, 56}}, {2, 73});
}

TEST_P(Sizes, WholeTiles) { check_widths({{64, 64}, {128, 256}, {512, 128}}, {1, 64}); }

TEST_P(Sizes, SeveralTilesInEveryDimension) {
  LayerCase setup{.layer = {.experts = 2, .top_k = 1, .hidden = 520, .inter = 328},
                  .tokens = 700,
                  .biases = Biases::both};
  for (const Layout& layout : kStoredLayouts) {
    setup.layout = layout;
    check(setup);
  }
  // Without a gate, a tile holds twice as many of the intermediate's columns.
  setup.layer.activation.kind = Activation::Kind::relu2;
  setup.layer.inter = 520;
  for (const Format format : plain_formats()) {
    setup.layer.format = format;
    setup.layout = kStoredLayouts[format == Format::fp16 ? 1 : 0];
    check(setup);
  }
}

// Pipelines wrap round several times, and kernels that split K have something to split.
TEST_P(Sizes, LongSums) {
  for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[3]}) {
    for (const int tokens : {1, 19}) {
      check({.layer = {.experts = 3, .top_k = 2, .hidden = 2056, .inter = 1160},
             .tokens = tokens,
             .layout = layout});
    }
  }
  check({.layer = {.experts = 2, .top_k = 1, .hidden = 31744, .inter = 64, .format = Format::fp32},
         .tokens = 5});
  check({.layer = {.experts = 2, .top_k = 2, .hidden = 64, .inter = 16384, .format = Format::fp16},
         .tokens = 5});
}

// Each block of a persistent kernel takes several tiles.
TEST_P(Sizes, MoreTilesThanMultiprocessors) {
  for (const int tokens : {30, 500}) {
    check({.layer = {.experts = 300, .top_k = 8, .hidden = 264, .inter = 136},
           .tokens = tokens,
           .routes = tokens > 100 ? Routes::skewed : Routes::uniform});
  }
}

TEST_P(Sizes, EveryRowCountOfAnExpertUpTo199) {
  for (const Layout& layout : {kStoredLayouts[0], kStoredLayouts[1]}) {
    check({.layer = {.experts = 200, .top_k = 4, .hidden = 72, .inter = 24},
           .tokens = 200 * 199 / 2 / 4,
           .routes = Routes::staircase,
           .layout = layout});
  }
}

// The sort changes its method with the number of slots.
TEST_P(Sizes, SlotCountsAroundPowersOfTwo) {
  for (int slots = 32; slots <= 16384; slots *= 2) {
    for (const int tokens : {slots, slots + 1}) {
      check({.layer = {.experts = 37, .top_k = 1, .hidden = 24, .inter = 16}, .tokens = tokens});
    }
  }
}

MOEKIT_TEST_ON_EVERY_DEVICE(Sizes);

}  // namespace
}  // namespace moekit::test
