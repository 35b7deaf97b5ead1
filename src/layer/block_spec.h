#pragma once

#include "moekit/block.h"

namespace moekit {

// The separate shared expert, as a layer of one expert.
LayerSpec shared_layer(const BlockSpec& spec);

// These throw InvalidInput. They leave to `route` the tensors that only it reads.
void check_block_weights(const BlockSpec& spec, const BlockWeights& weights);
void check_block_batch(const BlockSpec& spec, const BlockBatch& batch);

}  // namespace moekit
