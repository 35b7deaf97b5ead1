#include "models/layer_input.h"

#include <cmath>

#include "layer/fail.h"
#include "layer/scalar.h"
#include "models/tensor_loader.h"

namespace moekit::models {
namespace {

// A copy in another float type, rounded to nearest. It stays valid as long as `storage`.
StoredTensor convert(const StoredTensor& tensor, DType type,
                     std::vector<std::shared_ptr<const void>>& storage) {
  TensorLoader host;
  const TensorView source = host.load(tensor, {tensor.float_type(), tensor.shape});
  const auto copy = std::make_shared<std::vector<std::byte>>(source.elements() * size_of(type));
  for (std::int64_t index = 0, count = source.elements(); index < count; ++index) {
    const float value = load_float(source.data, source.dtype, index);
    store_float(copy->data(), type, index, value);
    if (std::isfinite(value) && !std::isfinite(load_float(copy->data(), type, index))) {
      tensor.refuse(
          fmt::format("holds {}, which is too large for the layer's type, {}", value, name_of(type)));
    }
  }
  storage.push_back(copy);
  StoredTensor converted = tensor;
  converted.bytes = *copy;
  return converted;
}

}  // namespace

LayerInput read_layer_input(const std::string& path, const LoadedBlock& block, Device device) {
  const SafetensorsFile file(path);
  const DType type = LayerSpec(block.spec.experts).io_type();
  TensorLoader loader(device);
  LayerInput input{.storage = {loader.storage()}};
  const auto load_rows = [&](const StoredTensor& tensor) {
    if (tensor.float_type() == type) return loader.load(tensor, {type, tensor.shape});
    input.conversions.push_back(fmt::format("{} converted from {} to the layer's {}", tensor.name,
                                            name_of(tensor.float_type()), name_of(type)));
    return loader.load(convert(tensor, type, input.storage), {type, tensor.shape});
  };
  const auto needed = [&](std::string_view name, std::string_view reason) -> const StoredTensor& {
    if (!file.tensors().contains(name)) fail("{}: has no tensor '{}', and {}", path, name, reason);
    return file.at(name);
  };

  const StoredTensor& x = file.at(kHiddenStates);
  if (x.shape.size() != 2 || x.shape[1] != block.spec.hidden) {
    x.refuse(fmt::format("is {}, but must be [tokens, {}]", x.shape_text(), block.spec.hidden));
  }
  input.batch.x = load_rows(x);
  if (block.spec.router_norm_epsilon) {
    const StoredTensor& residual = needed("router_input", "this family's router reads the residual stream");
    residual.require_shape(x.shape, "to match hidden_states");
    input.batch.router_input = load_rows(residual);
  }
  if (block.weights.expert_table.given()) {
    const StoredTensor& ids = needed("input_ids", "this layer routes by token id");
    const std::vector<std::int64_t> tokens = {x.shape[0]};
    // A tokenizer gives one row.
    if (ids.shape != std::vector<std::int64_t>{1, x.shape[0]})
      ids.require_shape(tokens, "to match hidden_states");
    require_ids_below(ids, block.weights.expert_table.shape[0], "tokens in the vocabulary");
    input.batch.token_ids = loader.load(ids, {ids.integer_type(), tokens});
  }
  return input;
}

}  // namespace moekit::models
