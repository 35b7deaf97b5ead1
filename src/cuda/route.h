#pragma once

#include "moekit/routing.h"

namespace moekit::cuda {

// The caller has checked the tensors, and there is at least one token.
void route(int device_index, const Routing& routing, const RouteTensors& tensors, const Execution& execution);

}  // namespace moekit::cuda
