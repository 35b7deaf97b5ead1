#pragma once

#include "layer/linear.h"
#include "moekit/device.h"

namespace moekit::cuda {

// Needs no workspace.
void linear(int device_index, const LinearTensors& tensors, const Execution& execution);

}  // namespace moekit::cuda
