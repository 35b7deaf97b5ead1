#include "models/block_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "layer/block_spec.h"
#include "layer/fail.h"
#include "models/quantized/expand.h"
#include "models/quantized/load_mlp.h"
#include "models/tensor_loader.h"

namespace moekit::models {
namespace {

using Shape = std::vector<std::int64_t>;
using Names = std::vector<std::string_view>;

constexpr std::string_view kByConfig = "according to config.json";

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
  BlockReader(const TensorStore& store, const Quantization* quantization, const TensorNames& names, int index,
              const LoadOptions& options)
      : store_(store),
        matrices_(store, quantization),
        names_(names),
        prefix_(find_block(store, names, index)),
        options_(options),
        loader_(options.device) {}

  LoadedBlock read(const MoeLayer& layer) {
    LoadedBlock loaded{.spec = layer.block, .storage = loader_.storage()};
    const BlockSpec& spec = layer.block;
    const LayerFields& experts = spec.experts;
    BlockWeights& weights = loaded.weights;
    read_router(layer, weights);
    read_experts(layer, loaded);
    if (spec.shared && spec.shared->gated) {
      weights.shared_gate = read_dense(names_.shared_gate, 1, spec.hidden, "the shared expert's gate");
    }
    if (spec.latent) {
      weights.latent_in = read_linear(names_.latent_in, experts.hidden, spec.hidden, layer.dense_biases,
                                      "the projection to the latent width");
      weights.latent_out = read_linear(names_.latent_out, spec.hidden, experts.hidden, layer.dense_biases,
                                       "the projection from the latent width");
      if (spec.latent_norm_epsilon)
        weights.latent_norm = read_float(at(names_.latent_norm), {experts.hidden});
    }
    loaded.notes = std::move(notes_);
    return loaded;
  }

 private:
  [[nodiscard]] bool has(std::string_view name) const {
    return !name.empty() && matrices_.open(place_of(name)).exists();
  }

  [[nodiscard]] MatrixPlace place_of(std::string_view name, int out = 0, int in = 0) const {
    return {prefix_ + std::string(name), out, in};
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

  // A matrix beside the experts. No kernel reads those quantised, and fp32 holds their values.
  TensorView read_dense(std::string_view name, int out, int in, std::string_view role) {
    const MatrixPlace place = place_of(name, out, in);
    if (!matrices_.is_quantized(place)) return read_float(at(name), {out, in});
    const Expanded expanded = expand(matrices_, std::array{place}, Biases::ignored, DType::fp32, loader_);
    notes_.push_back(fmt::format("{} dequantised to fp32 at load, from {}", role, name_of(expanded.stored)));
    return {expanded.projection.weight.data, DType::fp32, {out, in}};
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
    weights.router.weight = read_dense(router, outputs, spec.hidden, "the router");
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

  Linear read_linear(std::string_view name, int out, int in, bool biased, std::string_view role) {
    Linear linear{.weight = read_dense(name, out, in, role)};
    StoredMatrix stored = matrices_.open(place_of(name, out, in));
    if (!biased) read_bias(stored, false, DType::fp32);
    if (biased) linear.bias = read_float(at(bias_name(name)), {out});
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
    const auto has_rows = [&](std::string_view name, int rows) {
      const Shape& shape = matrices_.open(place_of(name)).values().shape;
      return shape.size() == 3 && shape[1] == rows;
    };
    return !has_rows(storage.gate_up, 2 * sizes.inter) || !has_rows(storage.down, sizes.hidden);
  }

  [[nodiscard]] StoredMlp locate(const MlpNames& storage, const MlpSizes& sizes) const {
    const int experts = sizes.experts.value_or(1);
    const bool turned = is_turned(storage, sizes);
    int stacked = is_per_expert(storage.down) ? 0 : sizes.experts.value_or(0);
    if (stacked > 0 && sizes.unused_experts > 0) {
      const Shape& shape = matrices_.open(place_of(storage.down)).values().shape;
      if (!shape.empty() && shape[0] == stacked + sizes.unused_experts) stacked += sizes.unused_experts;
    }
    StoredMlp mlp{.experts = std::vector<std::vector<MatrixPlace>>(experts), .biases = sizes.biases};
    if (!storage.gate_up.empty()) mlp.fused = storage.order;
    for (int expert = 0; expert < experts; ++expert) {
      const auto add = [&](std::string_view name, int out, int in, bool halves = false) {
        if (name.empty()) return;
        mlp.experts[expert].push_back(
            {prefix_ + for_expert(name, expert), out, in, stacked, expert, turned, halves});
      };
      add(storage.gate_up, 2 * sizes.inter, sizes.hidden, storage.order == GateUpOrder::gate_first);
      add(storage.gate, sizes.inter, sizes.hidden);
      add(storage.up, sizes.inter, sizes.hidden);
      add(storage.down, sizes.hidden, sizes.inter);
    }
    return mlp;
  }

  ExpertWeights read_plain_mlp(const MlpNames& storage, const MlpSizes& sizes) {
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

  struct Mlp {
    MlpRole role;
    const MlpNames& storage;
    MlpSizes sizes;
    StoredMlp stored;
    // Nothing if any of it is quantised.
    std::optional<DType> plain_type;
  };

  [[nodiscard]] Mlp find_mlp(MlpRole role, const std::vector<MlpNames>& storages,
                             const MlpSizes& sizes) const {
    const MlpNames& storage = best_match(storages);
    Mlp mlp{role, storage, sizes, locate(storage, sizes), {}};
    if (role == MlpRole::routed) matrices_.require_known_scheme(mlp.stored.experts.front().front());
    if (!matrices_.is_quantized(mlp.stored)) {
      mlp.plain_type = matrices_.open(mlp.stored.experts.front().front()).values().float_type();
    }
    return mlp;
  }

  // Sets the formats in `fields`.
  ExpertWeights read_mlp(const Mlp& mlp, const LoadOptions& options, LayerFields& fields) {
    if (mlp.plain_type && (!options.format || options.format == format_of(*mlp.plain_type))) {
      fields.format = format_of(*mlp.plain_type);
      return read_plain_mlp(mlp.storage, mlp.sizes);
    }
    const LoadedMlp loaded = load_mlp(matrices_, mlp.stored, mlp.role, fields, options, loader_);
    notes_.insert(notes_.end(), loaded.notes.begin(), loaded.notes.end());
    fields = loaded.fields;
    return loaded.weights;
  }

  void read_experts(const MoeLayer& layer, LoadedBlock& loaded) {
    BlockSpec& spec = loaded.spec;
    LayerFields& experts = spec.experts;
    const Mlp routed = find_mlp(
        MlpRole::routed, names_.experts,
        {experts.experts, experts.hidden, experts.inter, layer.expert_biases, experts.identity_ids.count});
    std::optional<Mlp> shared;
    if (spec.shared) {
      shared.emplace(find_mlp(MlpRole::shared, names_.shared,
                              {{}, spec.hidden, spec.shared->inter, layer.dense_biases}));
    }
    // Plain weights fix the type of x and y. Without any, the config does.
    const bool to_plain = options_.format && !is_quantized(*options_.format);
    const DType by_config = storage_type(experts.format);
    const DType stored_type =
        routed.plain_type.value_or(shared ? shared->plain_type.value_or(by_config) : by_config);
    experts.io_type = to_plain ? storage_type(*options_.format) : stored_type;
    experts.format = format_of(*experts.io_type);
    LayerFields shared_fields = shared ? *shared_layer(spec) : LayerFields{};

    loaded.weights.experts = read_mlp(routed, options_, experts);
    if (!is_quantized(experts.format)) {
      experts.io_type.reset();
      experts.input_format = options_.input_format.value_or(InputFormat::plain);
    }
    if (!shared) return;
    LoadOptions options = options_;
    // A quantised format leaves alone whatever the checkpoint's authors chose for their shared expert.
    if (!to_plain && !(routed.plain_type && shared->plain_type)) options.format.reset();
    loaded.weights.shared = read_mlp(*shared, options, shared_fields);
    if (shared_fields.format != experts.format) spec.shared->format = shared_fields.format;
    spec.shared->input_format = shared_fields.input_format;
    spec.shared->transforms_inputs = shared_fields.transforms_inputs;
  }

  const TensorStore& store_;
  MatrixReader matrices_;
  const TensorNames& names_;
  std::string prefix_;
  LoadOptions options_;
  TensorLoader loader_;
  std::vector<std::string> notes_;
  const StoredTensor* first_weight_ = nullptr;
};

}  // namespace

LoadedBlock read_block(const TensorStore& store, const Quantization* quantization, const TensorNames& names,
                       int index, const MoeLayer& layer, const LoadOptions& options) {
  LoadedBlock loaded = BlockReader(store, quantization, names, index, options).read(layer);
  loaded.spec.validate();
  return loaded;
}

}  // namespace moekit::models
