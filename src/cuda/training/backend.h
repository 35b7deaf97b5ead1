#pragma once

#include "layer/training_backend.h"

namespace moekit::cuda {

const TrainingBackend& training_backend();

}  // namespace moekit::cuda
