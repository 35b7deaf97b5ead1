#pragma once

#include "moekit/quantize.h"

// What Python needs of Packing::cuda beyond making it.
namespace moekit::python {

// Reads one expert's matrix back into `plain`, on the host. INT4's scales are not packed, so they stay as
// they are.
void unpack(Format format, const TensorView& packed, const QuantizedTensors& plain, int threads);

// As ExpertWeights::fused, for a `gate_up` that was packed as one matrix. Throws unless its halves lie apart.
ExpertWeights split_packed(const Projection& gate_up, const Projection& down, int inter, GateUpOrder order);

}  // namespace moekit::python
