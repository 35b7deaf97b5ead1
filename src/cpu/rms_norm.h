#pragma once

#include "layer/rms_norm.h"
#include "moekit/device.h"

namespace moekit::cpu {

// The caller has checked the tensors.
void rms_norm(const RmsNorm& norm, const Execution& execution);

}  // namespace moekit::cpu
