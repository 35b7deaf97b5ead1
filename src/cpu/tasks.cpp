#include "cpu/tasks.h"

#include <omp.h>

#include <algorithm>

#include "layer/integer.h"
#include "layer/scalar.h"

namespace moekit::cpu {
namespace {

constexpr std::int64_t kTasksPerThread = 16;

// A narrow task on [in, out] weights would read only a few cache lines from each row.
int width_step(Layout layout) { return layout == Layout::outputs_adjacent ? 128 : 32; }

}  // namespace

int thread_count(const Execution& execution) {
  return execution.threads > 0 ? execution.threads : omp_get_max_threads();
}

TaskGrid::TaskGrid(std::int64_t groups, std::int64_t outputs, Layout layout, int max_width, int threads)
    : groups_(groups), outputs_(outputs) {
  const std::int64_t wanted = std::max(ceil_div(kTasksPerThread * threads, std::max<std::int64_t>(groups, 1)),
                                       ceil_div(outputs, max_width));
  width_ = round_up(ceil_div(outputs, wanted), width_step(layout));
  tasks_per_group_ = ceil_div(outputs, width_);
}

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
