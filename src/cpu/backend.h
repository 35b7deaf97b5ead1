#pragma once

#include "layer/backend.h"

namespace moekit::cpu {

class ExpertsHooks;

const Backend& backend();

// As Executor::run, for an executor of that back end.
void run_with_hooks(const Executor& executor, int tactic, const ExpertWeights& weights, const Batch& batch,
                    const Execution& execution, const ExpertsHooks& hooks);

}  // namespace moekit::cpu
