#pragma once

#include <cuda.h>

#include "cuda/gemm.h"

namespace moekit::cuda::sm90 {

// Tells TMA how to load one half of a weight tile: `half_rows` rows by 64 inputs.
CUtensorMap weight_map(const Gemm& gemm, int half, int half_rows);

}  // namespace moekit::cuda::sm90
