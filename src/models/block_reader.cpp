#include "models/block_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "layer/fail.h"
#include "models/tensor_loader.h"

namespace moekit::models {
namespace {

using Shape = std::vector<std::int64_t>;
using Names = std::vector<std::string_view>;

constexpr std::string_view kByConfig = "according to config.json";

// What precedes a layer's number depends on whether the text model was saved alone, and by whom.
constexpr std::array<std::string_view, 7> kLayerPrefixes = {
    "model.layers.", "model.language_model.layers.", "language_model.model.layers.", "backbone.layers.",
    "language_model.layers.", "layers.",
    // As transformers saves Kimi K2.5.
    "language_model.model.blocks."};

std::string find_block(const TensorStore& store, const TensorNames& names, int index) {
  for (const std::string_view layers : kLayerPrefixes) {
    for (const std::string_view block : names.block) {
      std::string prefix = fmt::format("{}{}.{}", layers, index, block);
      if (store.contains_prefix(prefix)) return prefix;
    }
  }
  fail("{}: has no tensor of layer {}'s MoE block, such as '{}{}.{}{}'", store.listing(), index,
       kLayerPrefixes.front(), index, names.block.front(), names.router.front());
}

bool is_per_expert(std::string_view name) { return name.find('*') != std::string_view::npos; }

std::string for_expert(std::string_view name, int expert) {
  std::string text(name);
  return is_per_expert(name) ? text.replace(name.find('*'), 1, std::to_string(expert)) : text;
}

std::string bias_name(std::string_view weight) {
  constexpr std::string_view kWeight = ".weight";
  if (!weight.ends_with(kWeight)) return fmt::format("{}_bias", weight);
  return fmt::format("{}.bias", weight.substr(0, weight.size() - kWeight.size()));
}

// The routed experts, or the shared one.
struct MlpSizes {
  // None for the shared expert, whose tensors have no such dimension.
  std::optional<int> experts;
  int hidden;
  int inter;
  bool biases;
  // Some releases of transformers stack unused matrices for LongCat's identity experts after the others.
  int unused_experts = 0;
};

class BlockReader {
 public:
  BlockReader(const TensorStore& store, const TensorNames& names, int index, const PlaceTensor& place)
      : store_(store), names_(names), prefix_(find_block(store, names, index)), loader_(place) {}

  LoadedBlock read(const MoeLayer& layer) {
    LoadedBlock loaded{.spec = layer.block, .storage = loader_.storage()};
    const BlockSpec& spec = layer.block;
    const LayerFields& experts = spec.experts;
    BlockWeights& weights = loaded.weights;
    read_router(layer, weights);
    weights.experts = read_mlp(names_.experts, {experts.experts, experts.hidden, experts.inter,
                                                layer.expert_biases, experts.identity_ids.count});
    loaded.spec.experts.format = format_of(weights.experts.down.weight.dtype);
    if (spec.shared) {
      weights.shared = read_mlp(names_.shared, {{}, spec.hidden, spec.shared->inter, layer.dense_biases});
      if (spec.shared->gated) weights.shared_gate = read_float(at(names_.shared_gate), {1, spec.hidden});
    }
    if (spec.latent) {
      weights.latent_in = read_linear(names_.latent_in, experts.hidden, spec.hidden, layer.dense_biases);
      weights.latent_out = read_linear(names_.latent_out, spec.hidden, experts.hidden, layer.dense_biases);
      if (spec.latent_norm_epsilon)
        weights.latent_norm = read_float(at(names_.latent_norm), {experts.hidden});
    }
    return loaded;
  }

 private:
  [[nodiscard]] bool has(std::string_view name) const {
    return !name.empty() && store_.contains(prefix_ + std::string(name));
  }

  [[nodiscard]] const StoredTensor& at(std::string_view name) const {
    return store_.at(prefix_ + std::string(name));
  }

  [[nodiscard]] std::string_view first_present(const Names& spellings) const {
    const auto found = std::ranges::find_if(spellings, [&](std::string_view name) { return has(name); });
    if (found != spellings.end()) return *found;
    fail("{}: has no tensor '{}{}'", store_.listing(), prefix_, fmt::join(spellings, "' or '" + prefix_));
  }

  // The one with the most tensors present, so that a missing tensor is reported under its own name.
  [[nodiscard]] const MlpNames& best_match(const std::vector<MlpNames>& storages) const {
    return *std::ranges::max_element(storages, {}, [&](const MlpNames& storage) {
      return std::ranges::count_if(std::array{storage.gate_up, storage.gate, storage.up, storage.down},
                                   [&](std::string_view name) { return has(for_expert(name, 0)); });
    });
  }

  // Of any float type.
  TensorView read_float(const StoredTensor& tensor, const Shape& shape) {
    const DType type = tensor.float_type();
    tensor.require_shape(shape, kByConfig);
    return loader_.load(tensor, {type, shape});
  }

  // A tensor that must have the type of the experts' first.
  const StoredTensor& checked(std::string_view name, const Shape& shape) {
    const StoredTensor& tensor = at(name);
    if (first_weight_ == nullptr) first_weight_ = &tensor;
    if (tensor.float_type() != first_weight_->float_type()) {
      tensor.refuse(fmt::format("is {}, but '{}' is {}, and a layer's experts have one type", tensor.type,
                                first_weight_->name, first_weight_->type));
    }
    tensor.require_shape(shape, kByConfig);
    return tensor;
  }

  void refuse_bias_of(std::string_view weight) const {
    if (const std::string name = bias_name(weight); has(name)) {
      at(name).refuse(fmt::format("should not exist {}", kByConfig));
    }
  }

  void read_router(const MoeLayer& layer, BlockWeights& weights) {
    const BlockSpec& spec = layer.block;
    const int outputs = spec.router_outputs();
    const std::string_view router = first_present(names_.router);
    weights.router.weight = read_float(at(router), {outputs, spec.hidden});
    if (layer.router_bias) weights.router.bias = read_float(at(bias_name(router)), {outputs});
    if (layer.selection_bias) {
      const StoredTensor& bias = at(first_present(names_.selection_bias));
      // ERNIE stores it as a row.
      if (bias.shape != Shape{1, outputs}) bias.require_shape({outputs}, kByConfig);
      weights.selection_bias = loader_.load(bias, {bias.float_type(), Shape{outputs}});
    }
    if (layer.routes_by_token_id) {
      const StoredTensor& table = at(names_.expert_table);
      table.require_shape({table.shape.empty() ? 1 : table.shape[0], spec.routing.top_k}, kByConfig);
      require_ids_below(table, outputs, "experts");
      weights.expert_table = loader_.load(table, {table.integer_type(), table.shape});
    }
    if (!names_.expert_scale.empty()) weights.expert_scale = read_float(at(names_.expert_scale), {outputs});
    if (spec.router_norm_epsilon) {
      weights.router_input_scale = read_float(at(names_.router_input_scale), {spec.hidden});
    }
  }

  Linear read_linear(std::string_view name, int out, int in, bool biased) {
    Linear linear{.weight = read_float(checked(name, {out, in}), {out, in})};
    if (!biased) refuse_bias_of(name);
    if (biased) linear.bias = read_float(checked(bias_name(name), {out}), {out});
    return linear;
  }

  // One tensor with a `shape` for each expert, as [experts, shape…].
  TensorView read_stacked(std::string_view name, const MlpSizes& sizes, const Shape& shape) {
    const int experts = sizes.experts.value_or(1);
    Shape whole = shape;
    whole.insert(whole.begin(), experts + sizes.unused_experts);
    if (at(name).shape != whole) whole.front() = experts;
    const StoredTensor& tensor = checked(name, sizes.experts ? whole : shape);
    return loader_.load(tensor, {tensor.float_type(), whole}).slice(0, 0, experts);
  }

  Projection read_projection(std::string_view name, const MlpSizes& sizes, int out, int in, bool turned) {
    Projection projection{.weight = turned ? read_stacked(name, sizes, {in, out}).transposed(1, 2)
                                           : read_stacked(name, sizes, {out, in})};
    if (!sizes.biases) refuse_bias_of(name);
    if (sizes.biases) projection.bias = read_stacked(bias_name(name), sizes, {out});
    return projection;
  }

  // Each expert's matrices follow one another, so that gate and up come out in the default layout.
  Projection stack(const Names& matrices, int experts, int out, int in) {
    std::vector<const StoredTensor*> parts;
    for (int expert = 0; expert < experts; ++expert) {
      for (const std::string_view matrix : matrices) {
        const std::string name = for_expert(matrix, expert);
        parts.push_back(&checked(name, {out, in}));
        refuse_bias_of(name);
      }
    }
    return {.weight = loader_.load(parts,
                                   {parts[0]->float_type(), Shape{experts, std::ssize(matrices) * out, in}})};
  }

  [[nodiscard]] bool is_turned(const MlpNames& storage, const MlpSizes& sizes) const {
    if (storage.orientation != MlpNames::Orientation::either) {
      return storage.orientation == MlpNames::Orientation::in_out;
    }
    // One of the two tensors may be square, but never both, so together their shapes always tell.
    const int experts = sizes.experts.value_or(1);
    return at(storage.gate_up).shape != Shape{experts, 2 * sizes.inter, sizes.hidden} ||
           at(storage.down).shape != Shape{experts, sizes.hidden, sizes.inter};
  }

  ExpertWeights read_mlp(const std::vector<MlpNames>& storages, const MlpSizes& sizes) {
    const MlpNames& storage = best_match(storages);
    const int hidden = sizes.hidden;
    const int inter = sizes.inter;
    const bool gated = !storage.gate.empty();
    if (is_per_expert(storage.down)) {
      const int experts = sizes.experts.value_or(1);
      const Projection first =
          stack(gated ? Names{storage.gate, storage.up} : Names{storage.up}, experts, inter, hidden);
      const Projection down = stack({storage.down}, experts, hidden, inter);
      return gated ? ExpertWeights::fused(first, down) : ExpertWeights{.up = first, .down = down};
    }
    const bool turned = is_turned(storage, sizes);
    const auto into_inter = [&](std::string_view name, int rows) {
      return name.empty() ? Projection{} : read_projection(name, sizes, rows, hidden, turned);
    };
    const Projection gate_up = into_inter(storage.gate_up, 2 * inter);
    const ExpertWeights apart{.gate = into_inter(storage.gate, inter),
                              .up = into_inter(storage.up, inter),
                              .down = read_projection(storage.down, sizes, hidden, inter, turned)};
    return storage.gate_up.empty() ? apart : ExpertWeights::fused(gate_up, apart.down, storage.order);
  }

  const TensorStore& store_;
  const TensorNames& names_;
  std::string prefix_;
  TensorLoader loader_;
  const StoredTensor* first_weight_ = nullptr;
};

}  // namespace

LoadedBlock read_block(const TensorStore& store, const TensorNames& names, int index, const MoeLayer& layer,
                       const PlaceTensor& place) {
  return BlockReader(store, names, index, place).read(layer);
}

}  // namespace moekit::models
