#pragma once

#include "layer/linear.h"
#include "layer/rms_norm.h"
#include "moekit/device.h"

// The dense steps of a block, on any device. The caller has checked the tensors.
namespace moekit {

void linear(Device device, const LinearTensors& tensors, const Execution& execution);
void rms_norm(Device device, const RmsNorm& norm, const Execution& execution);

}  // namespace moekit
