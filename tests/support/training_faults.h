#pragma once

#include <functional>
#include <string>

#include "support/training_reference.h"

namespace moekit::test {

struct TrainingRun {
  // One line for each thing that is wrong, or nothing.
  std::string faults;
  // The kernels that ran, as "forward + backward".
  std::string kernels;
};

// The right values for the kernels of that name.
using Expectation = std::function<const Passes&(const std::string& kernels)>;

// Runs both passes under each poison, with `host` copied to the plan's device. Both runs must give the same
// bits, the right values, and write nowhere else. Without adapters, y must have the bits of `inference`.
TrainingRun run_training(const TrainingPlan& plan, const Plan& inference, const TrainingData& host,
                         const Expectation& expected);

}  // namespace moekit::test
