#pragma once

#include <cstdint>

#include "moekit/format.h"
#include "moekit/weights.h"

namespace moekit::cuda {

// The bytes of one expert's matrix in Packing::cuda: a multiple of 16.
std::int64_t packed_bytes(Format format, std::int64_t outputs, std::int64_t inputs);

// Packs 4-bit weights that lie on the GPU in Packing::plain into `packed`, [experts, packed_bytes], and waits
// for the stream. Throws InvalidInput if a scale is NaN, or too large to be applied exactly.
void pack(int device_index, Format format, const Projection& plain, std::int64_t inputs,
          const MutableTensorView& packed, void* stream);

}  // namespace moekit::cuda
