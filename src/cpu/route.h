#pragma once

#include "moekit/routing.h"

namespace moekit::cpu {

// The caller has checked the tensors.
void route(const Routing& routing, const RouteTensors& tensors, const Execution& execution);

}  // namespace moekit::cpu
