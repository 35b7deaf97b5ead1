#pragma once

#include <cstddef>

#include "layer/memory.h"
#include "moekit/device.h"

namespace moekit {

// Throws Unsupported, with the reason, unless the device can be used.
void require_available(Device device);

const Memory& memory_of(Device device);

}  // namespace moekit
