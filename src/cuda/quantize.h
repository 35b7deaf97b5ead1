#pragma once

#include <optional>

#include "layer/quantizer.h"

// These wait for the stream.
namespace moekit::cuda {

// Returns the first expert that has a weight which is not finite, if one does.
std::optional<std::int64_t> quantize(int device_index, const quantizer::Job& job, void* stream);
void dequantize(int device_index, Format format, const Projection& quantized, const MutableTensorView& weight,
                void* stream);

}  // namespace moekit::cuda
