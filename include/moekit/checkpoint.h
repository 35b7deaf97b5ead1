#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "moekit/block.h"
#include "moekit/model.h"

namespace moekit {

// A layer of a checkpoint, ready for BlockPlan.
struct LoadedBlock {
  // Its formats are those of the tensors, whatever the config says.
  BlockSpec spec{};
  BlockWeights weights{};
  // Keeps the memory behind `weights` alive, also after the Checkpoint is gone.
  std::shared_ptr<const void> storage{};
  // What differs from the checkpoint, for the user to read: each conversion, and inputs left unquantised.
  std::vector<std::string> notes{};
};

struct LoadOptions {
  // Where the weights go. Quantised ones are packed for it.
  Device device = Device::cpu();
  // Quantises plain experts, or converts any to a plain format. Quantised ones are never quantised again.
  std::optional<Format> format{};
  // In place of the one that the checkpoint asks for.
  std::optional<InputFormat> input_format{};
};

// A Hugging Face model folder: config.json, and model.safetensors or the shards of its index.
class Checkpoint {
 public:
  // Throws Unsupported if it is quantised by an unknown method.
  explicit Checkpoint(const std::string& folder);

  [[nodiscard]] const Model& model() const;

  // Opens only the shards that hold this layer. On the CPU, plain stacked tensors are views of the mapped
  // files. All others are copied, quantised ones an expert at a time.
  [[nodiscard]] LoadedBlock load_block(int layer, const LoadOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace moekit
