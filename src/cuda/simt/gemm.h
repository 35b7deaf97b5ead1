#pragma once

#include "cuda/block_tiles.h"

namespace moekit::cuda::simt {

inline constexpr int kTileRows = 64;

void multiply(const BlockGemm& work, void* stream);

}  // namespace moekit::cuda::simt
