#pragma once

#include <cstdint>
#include <vector>

#include "moekit/block.h"
#include "moekit/quantize.h"
#include "support/tensor.h"

namespace moekit::test {

// One call of a block, and the optional tensors that it brings.
struct BlockCase {
  BlockSpec spec{};
  std::int64_t tokens = 19;
  bool biases = false;  // On the router, the experts and the latent projections.
  bool selection_bias = false;
  bool expert_scale = false;
  bool expert_table = false;
  bool router_input = false;
  bool gate_on_fused = false;
  std::uint64_t seed = 1;
};

// Random tensors for a case. The same case gives the same values on every device.
class BlockData {
 public:
  BlockData(const BlockCase& setup, Device device);

  // For another seed of the same case, which is not quantised.
  void copy_inputs_from(const BlockData& source);

  BlockWeights weights;
  BlockBatch batch;
  Tensor y;

 private:
  std::vector<Tensor> inputs_;
  std::vector<QuantizedExperts> quantized_;
};

}  // namespace moekit::test
