#pragma once

#include "layer/rms_norm.h"
#include "moekit/device.h"

namespace moekit::cuda {

// The caller has checked the tensors, and there is at least one token.
void rms_norm(int device_index, const RmsNorm& norm, const Execution& execution);

}  // namespace moekit::cuda
