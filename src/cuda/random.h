#pragma once

#include "layer/noise.h"

namespace moekit::cuda {

// Waits for the fill. `palette` is on the GPU, and `element_bytes` is 2 or 4.
void fill_from_palette(int index, const noise::PaletteFill& fill, const void* palette, int element_bytes);

}  // namespace moekit::cuda
