#pragma once

#include <optional>

#include "layer/quantizer.h"

namespace moekit::cpu {

// Returns the first expert that has a weight which is not finite, if one does.
std::optional<std::int64_t> quantize(const quantizer::Job& job, const Execution& execution);
void dequantize(Format format, const Projection& quantized, const MutableTensorView& weight,
                const Execution& execution);

}  // namespace moekit::cpu
