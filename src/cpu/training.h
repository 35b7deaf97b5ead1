#pragma once

#include "layer/training_backend.h"

namespace moekit::cpu {

const TrainingBackend& training_backend();

}  // namespace moekit::cpu
