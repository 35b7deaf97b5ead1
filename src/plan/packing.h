#pragma once

#include "moekit/device.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

namespace moekit {

// The part of checking weights that depends on the device. They have passed `check_weights`.
void check_packing(const LayerSpec& spec, Device device, const ExpertWeights& weights);

}  // namespace moekit
