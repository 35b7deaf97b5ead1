#pragma once

#include "layer/training_backend.h"

namespace moekit {

// Null if this build has none for that kind of device.
const TrainingBackend* training_backend_for(Device::Kind kind);

}  // namespace moekit
