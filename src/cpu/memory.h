#pragma once

#include "layer/memory.h"

namespace moekit::cpu {

const Memory& memory();

}  // namespace moekit::cpu
