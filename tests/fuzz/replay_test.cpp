#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "fuzz/targets.h"

namespace moekit::fuzz {
namespace {

// A seed that is refused would lead its fuzzer nowhere.
void expect_accepted(bool (*target)(std::string_view), std::initializer_list<const char*> folders) {
  for (const char* folder : folders) {
    int seeds = 0;
    for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) {
      if (is_directory(path) || path.extension() == ".md" || path.extension() == ".sh") continue;
      std::ifstream file(path, std::ios::binary);
      EXPECT_TRUE(target(std::string(std::istreambuf_iterator<char>(file), {}))) << path;
      ++seeds;
    }
    EXPECT_GT(seeds, 0) << folder;
  }
}

// The folders are those of run.sh.
TEST(FuzzSeeds, Checkpoint) { expect_accepted(checkpoint, {"tests/fuzz/seeds/checkpoint"}); }
TEST(FuzzSeeds, Config) {
  expect_accepted(
      config, {"tests/fuzz/seeds/config", "tests/fuzz/seeds/checkpoint", "tests/data/configs", "presets"});
}
TEST(FuzzSeeds, Table) { expect_accepted(table, {"tests/data/tuning", "tables", "tables/shapes"}); }
TEST(FuzzSeeds, Trace) { expect_accepted(trace, {"tests/fuzz/seeds/trace"}); }

}  // namespace
}  // namespace moekit::fuzz
