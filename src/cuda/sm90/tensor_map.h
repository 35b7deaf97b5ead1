#pragma once

#include <cuda.h>

#include "cuda/gemm.h"

namespace moekit::cuda::sm90 {

// Tells TMA how to load one half of a weight tile: `half_rows` rows by one line of 128 bytes.
CUtensorMap weight_map(const Gemm& gemm, int half, int half_rows);

}  // namespace moekit::cuda::sm90
