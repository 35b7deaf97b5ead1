#include "moekit/checkpoint.h"

#include "layer/fail.h"
#include "models/block_reader.h"
#include "models/config.h"

namespace moekit {
namespace {

Model read_plain_model(const std::string& folder) {
  if (!models::is_folder(folder)) {
    fail("{}: {}; a checkpoint is a folder with config.json and safetensors files", folder,
         models::path_exists(folder) ? "is not a folder" : "does not exist");
  }
  Model model = models::read_folder_config(folder);
  if (!model.quantization.empty()) {
    fail<Unsupported>("{}: is quantised with {}, and only fp32, fp16 and bf16 checkpoints can be read",
                      folder, model.quantization);
  }
  return model;
}

}  // namespace

struct Checkpoint::State {
  explicit State(const std::string& folder) : model(read_plain_model(folder)), store(folder) {}

  Model model;
  models::TensorStore store;
};

Checkpoint::Checkpoint(const std::string& folder) : state_(std::make_shared<const State>(folder)) {}

const Model& Checkpoint::model() const { return state_->model; }

LoadedBlock Checkpoint::load_block(int layer, const PlaceTensor& place) const {
  const models::TensorNames& names = models::family_named(model().family).tensors;
  return models::read_block(state_->store, names, layer, model().layer(layer), place);
}

}  // namespace moekit
