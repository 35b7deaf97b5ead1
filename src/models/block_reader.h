#pragma once

#include "models/family.h"
#include "models/quantized/scheme.h"
#include "models/tensor_store.h"
#include "moekit/checkpoint.h"

namespace moekit::models {

// Finds the tensors of layer `index` by the family's names, and checks each against the config's `layer`.
// `quantization` is null if the config has none.
LoadedBlock read_block(const TensorStore& store, const Quantization* quantization, const TensorNames& names,
                       int index, const MoeLayer& layer, const LoadOptions& options);

}  // namespace moekit::models
