#pragma once

#include <optional>
#include <string>

#include "models/json.h"
#include "moekit/flops.h"

namespace moekit::models {

ModelCost count_config(const JsonField& root, const TrainingStep& step);

// What `moekit flops --json` writes, and `moekit.flops` returns.
std::string flops_json(const ModelCost& cost, const std::optional<StepTime>& time);

}  // namespace moekit::models
