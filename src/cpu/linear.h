#pragma once

#include "layer/linear.h"
#include "moekit/device.h"

namespace moekit::cpu {

// Needs no workspace. The caller has checked the tensors.
void linear(const LinearTensors& tensors, const Execution& execution);

}  // namespace moekit::cpu
