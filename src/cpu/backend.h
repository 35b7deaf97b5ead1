#pragma once

#include "layer/backend.h"

namespace moekit::cpu {

const Backend& backend();

}  // namespace moekit::cpu
