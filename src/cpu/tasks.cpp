#include "cpu/tasks.h"

#include <omp.h>

#include <algorithm>

#include "layer/integer.h"
#include "layer/scalar.h"

namespace moekit::cpu {
namespace {

// The width for which the last thread should finish first.
int best_width(std::int64_t groups, std::int64_t outputs, Layout layout, int max_width, int threads) {
  // What starting a task costs, in outputs. On [in, out] weights, a narrow task restarts at every row.
  const bool short_runs = layout == Layout::outputs_adjacent;
  const int overhead = short_runs ? 128 : 8;
  const int step = short_runs ? kSumsPadding : 16;
  const auto cost = [&](int width) {
    // Tasks differ in length, which adds about half a round.
    const std::int64_t half_rounds = 2 * ceil_div(groups * ceil_div(outputs, width), threads) + 1;
    return half_rounds * (width + overhead);
  };
  int best = step;
  for (int width = 2 * step; width <= max_width; width += step) {
    if (cost(width) < cost(best)) best = width;
  }
  return best;
}

}  // namespace

int thread_count(const Execution& execution) {
  return execution.threads > 0 ? execution.threads : omp_get_max_threads();
}

TaskGrid::TaskGrid(std::int64_t groups, std::int64_t outputs, Layout layout, int max_width, int threads)
    : groups_(groups),
      outputs_(outputs),
      width_(best_width(groups, outputs, layout, max_width, threads)),
      tasks_per_group_(ceil_div(outputs, width_)) {}

Task TaskGrid::operator[](std::int64_t index) const {
  const std::int64_t first = index % tasks_per_group_ * width_;
  return {index / tasks_per_group_, first, static_cast<int>(std::min(width_, outputs_ - first))};
}

Bias::Bias(const TensorView& bias, std::int64_t expert, const Task& task)
    : count_(bias.given() ? task.outputs : 0) {
  for (int output = 0; output < count_; ++output) {
    values_[output] = load_float(address(bias, expert), bias.dtype,
                                 (task.first_output + output) * bias.strides[bias.rank - 1]);
  }
}

}  // namespace moekit::cpu
