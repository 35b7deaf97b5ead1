#pragma once

#include <vector>

#include "layer/backend.h"

namespace moekit {

// The back ends of this build for a kind of device, fastest first.
std::vector<const Backend*> backends_for(Device::Kind kind);

}  // namespace moekit
