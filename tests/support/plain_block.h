#pragma once

#include "moekit/block.h"
#include "support/faults.h"

namespace moekit::test {

// The block's output by plain steps in fp64, from tensors on the host. It leaves out the tokens whose routing
// is too near a tie.
Expected plain_block(const BlockSpec& spec, const BlockWeights& weights, const BlockBatch& batch);

}  // namespace moekit::test
