#pragma once

#include "models/family.h"
#include "models/tensor_store.h"
#include "moekit/checkpoint.h"

namespace moekit::models {

// Finds the tensors of layer `index` by the family's names, and checks each against the config's `layer`.
LoadedBlock read_block(const TensorStore& store, const TensorNames& names, int index, const MoeLayer& layer,
                       const PlaceTensor& place);

}  // namespace moekit::models
