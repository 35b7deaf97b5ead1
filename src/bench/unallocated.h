#pragma once

#include <cstdint>

#include "bench/shape.h"
#include "moekit/batch.h"
#include "moekit/device.h"
#include "moekit/weights.h"

// Views laid out as RandomWeights and RandomBatches are, with no memory behind them. They are for asking a
// plan what it would do with a layer of any size, never for running it.
namespace moekit::bench {

ExpertWeights unallocated_weights(const Shape& shape, Device device);
Batch unallocated_batch(const LayerSpec& spec, std::int64_t tokens);

}  // namespace moekit::bench
