#include "moekit/checkpoint.h"

#include "layer/fail.h"
#include "models/block_reader.h"
#include "models/config.h"

namespace moekit {
namespace {

models::Config read_checkpoint_config(const std::string& folder) {
  if (!models::is_folder(folder)) {
    fail("{}: {}; a checkpoint is a folder with config.json and safetensors files", folder,
         models::path_exists(folder) ? "is not a folder" : "does not exist");
  }
  models::Config config = models::read_folder_config(folder);
  if (config.quantization) config.quantization->require_known_method();
  return config;
}

}  // namespace

struct Checkpoint::State {
  explicit State(const std::string& folder) : config(read_checkpoint_config(folder)), store(folder) {}

  models::Config config;
  models::TensorStore store;
};

Checkpoint::Checkpoint(const std::string& folder) : state_(std::make_shared<const State>(folder)) {}

const Model& Checkpoint::model() const { return state_->config.model; }

LoadedBlock Checkpoint::load_block(int layer, const LoadOptions& options) const {
  const models::TensorNames& names = models::family_named(model().family).tensors;
  const auto& quantization = state_->config.quantization;
  return models::read_block(state_->store, quantization ? &*quantization : nullptr, names, layer,
                            model().layer(layer), options);
}

}  // namespace moekit
