#include "cpu/task_queue.h"

#include <gmock/gmock.h>

namespace moekit::test {
namespace {

// One thread takes every share, as it must if OpenMP gives a region fewer threads than were asked for.
TEST(CpuTaskQueue, GivesEachOutputOfEachGroupOnce) {
  constexpr int kMaxWidth = 512;
  for (const cpu::Layout layout : {cpu::Layout::inputs_adjacent, cpu::Layout::outputs_adjacent}) {
    for (const auto& [groups, outputs] : {std::pair{0, 5}, {1, 1}, {8, 768}, {3, 2881}, {130, 33}}) {
      for (const int threads : {1, 3, 16, 200}) {
        std::vector<int> taken(std::size_t{1} * groups * outputs);
        cpu::TaskQueue(groups, outputs, layout, kMaxWidth, threads)
            .drain([&, size = outputs](cpu::Task task) {
              ASSERT_THAT(task.outputs, testing::AllOf(testing::Ge(1), testing::Le(kMaxWidth)));
              ASSERT_LE(task.first_output + task.outputs, size);
              for (int output = 0; output < task.outputs; ++output) {
                ++taken.at(task.group * size + task.first_output + output);
              }
            });
        EXPECT_THAT(taken, testing::Each(1)) << groups << " by " << outputs << " on " << threads;
      }
    }
  }
}

}  // namespace
}  // namespace moekit::test
