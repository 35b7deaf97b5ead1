#include "bench/stages.h"

#include <gtest/gtest.h>

namespace moekit::bench {
namespace {

TEST(FirstGemmShare, RunsFromTheSortToTheEndOfTheFirstGemm) {
  EXPECT_EQ(first_gemm_share({{"sort", 1}, {"gemm 1", 4}, {"gemm 2", 2}, {"combine", 1}}), 0.625);
  EXPECT_EQ(
      first_gemm_share({{"pass #1", 1}, {"gemm #1", 1}, {"pass #2", 1}, {"gemm #2", 4}, {"combine", 1}}),
      0.25);
}

TEST(FirstGemmShare, StartsAgainWithEachChunk) {
  EXPECT_EQ(first_gemm_share({{"dense #1", 3},
                              {"dense #2", 1},
                              {"combine #1", 1},
                              {"dense #3", 1},
                              {"dense #4", 1},
                              {"combine #2", 1}}),
            0.5);
}

TEST(FirstGemmShare, IsWholeIfOneLaunchRunsBothGemms) {
  EXPECT_EQ(first_gemm_share(
                {{"place", 1}, {"layer #1", 4}, {"combine #1", 1}, {"layer #2", 4}, {"combine #2", 1}}),
            1);
  EXPECT_EQ(first_gemm_share({{"decode", 4}}), 1);
}

}  // namespace
}  // namespace moekit::bench
