#pragma once

#include <cstddef>
#include <string>

#include "layer/memory.h"
#include "moekit/device.h"

namespace moekit {

// Throws Unsupported, with the reason, unless the device can be used.
void require_available(Device device);

// What its maker calls it, as "NVIDIA H100 80GB HBM3".
const std::string& device_model(Device device);

const Memory& memory_of(Device device);

}  // namespace moekit
