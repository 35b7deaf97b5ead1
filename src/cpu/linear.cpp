#include "cpu/linear.h"

#include <algorithm>

#include "cpu/tasks.h"
#include "layer/integer.h"

namespace moekit::cpu {
namespace {

void run_task(Target target, const LinearTensors& tensors, const Matrix& weight, const Task& task) {
  const std::int64_t first_token = task.group * kMaxProductTokens;
  TokenRows tokens{
      .dtype = tensors.x.dtype,
      .count = static_cast<int>(std::min<std::int64_t>(kMaxProductTokens, tensors.x.shape[0] - first_token))};
  for (int token = 0; token < tokens.count; ++token)
    tokens.rows[token] = address(tensors.x, first_token + token);
  Sums sums;
  multiply(target, weight.slice(task.first_output, task.outputs), tokens, sums.row(0));

  const RowKernels& kernels = row_kernels(target);
  const Bias bias(tensors.bias, 0, task);
  for (int token = 0; token < tokens.count; ++token) {
    bias.add_to(kernels, sums.row(token));
    if (tensors.addend.given()) {
      kernels.add(sums.row(token), task.outputs, 1,
                  address(tensors.addend, first_token + token, task.first_output), tensors.addend.dtype);
    }
    kernels.store(sums.row(token), task.outputs, address(tensors.y, first_token + token, task.first_output),
                  tensors.y.dtype);
  }
}

}  // namespace

void linear(const LinearTensors& tensors, const Execution& execution) {
  if (tensors.y.elements() == 0) return;
  const Target target = best_target();
  const int threads = thread_count(execution);
  const Matrix weight = Matrix::of(tensors.weight);
  const TaskGrid tasks(ceil_div(tensors.x.shape[0], kMaxProductTokens), weight.outputs, weight.layout,
                       kMaxProductOutputs, threads);
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (tasks.size() > 1)
  for (std::int64_t index = 0; index < tasks.size(); ++index) run_task(target, tensors, weight, tasks[index]);
}

}  // namespace moekit::cpu
