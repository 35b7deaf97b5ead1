#pragma once

#include "layer/backend.h"

namespace moekit::cuda {

// A Hopper kernel for a few tokens.
const Backend& decode_backend();
// wgmma and TMA kernels for Hopper.
const Backend& sm90_backend();
// mma.sync kernels for every GPU from Ampere on.
const Backend& sm80_backend();
// fp32 arithmetic on any sizes and strides.
const Backend& simt_backend();

}  // namespace moekit::cuda
