#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "moekit/block.h"
#include "moekit/model.h"

namespace moekit {

// A layer of a checkpoint, ready for BlockPlan.
struct LoadedBlock {
  // Its format is that of the stored experts, whatever the config says.
  BlockSpec spec{};
  BlockWeights weights{};
  // Keeps the host memory behind `weights` alive, also after the Checkpoint is gone.
  std::shared_ptr<const void> storage{};
};

// Copies a tensor to where it will be used, such as a GPU, and returns the copy's address. The caller owns
// the copy.
using PlaceTensor = std::function<const void*(std::span<const std::byte> bytes)>;

// A Hugging Face model folder: config.json, and model.safetensors or the shards of its index.
class Checkpoint {
 public:
  // Throws Unsupported if it is quantised.
  explicit Checkpoint(const std::string& folder);

  [[nodiscard]] const Model& model() const;

  // Opens only the shards that hold this layer. Without `place` the weights are in host memory: stacked
  // tensors are views of the mapped files, and tensors stored one expert at a time are stacked in a copy.
  [[nodiscard]] LoadedBlock load_block(int layer, const PlaceTensor& place = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace moekit
