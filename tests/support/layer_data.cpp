#include "support/layer_data.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "bench/random.h"
#include "moekit/quantize.h"

namespace moekit::test {
namespace {

struct Slots {
  std::vector<double> ids;
  std::vector<double> weights;
};

void make_staircase(const LayerCase& setup, Slots& slots) {
  std::size_t slot = 0;
  for (int expert = 0; expert < setup.layer.experts; ++expert) {
    for (int step = 0; step < expert && slot < slots.ids.size(); ++step) {
      slots.ids[slot++] = setup.layer.first_expert + expert;
    }
  }
  std::shuffle(slots.ids.begin(), slots.ids.end(), std::mt19937_64(setup.seed));
}

void scatter(const LayerCase& setup, Slots& slots) {
  const IdRange identity = setup.layer.identity_ids;
  const double first = setup.layer.first_expert;
  // Each is just outside a range, or would fall inside it if it were cut to fewer bits.
  std::vector<double> strangers = {-1,      first - 1,  first + setup.layer.experts,          first + 0x1p16,
                                   -0x1p31, 0x1p31 - 1, 1.0 * identity.first + identity.count};
  if (setup.id_type == DType::int64) strangers.insert(strangers.end(), {first + 0x1p32, first - 0x1p32});
  std::erase_if(strangers, [&](double id) {
    return (id >= first && id < first + setup.layer.experts) ||
           (id >= identity.first && id < identity.first + identity.count);
  });
  std::mt19937_64 random(setup.seed);
  for (std::size_t slot = 0; slot < slots.ids.size(); ++slot) {
    const auto lot = random() % 4;
    if (lot == 0) {
      slots.ids[slot] = strangers[random() % strangers.size()];
      slots.weights[slot] = NAN;
    } else if (lot == 1 && identity.count > 0) {
      slots.ids[slot] = identity.first + static_cast<int>(random() % identity.count);
    }
  }
}

Slots draw_slots(const LayerCase& setup) {
  const LayerFields& layer = setup.layer;
  const bench::RandomRouting routing =
      bench::random_routing({.tokens = setup.tokens,
                             .experts = std::max(layer.experts, layer.top_k),
                             .top_k = layer.top_k,
                             .seed = setup.seed,
                             .hot_share = setup.routes == Routes::skewed ? 0.8 : 0});
  const int last_expert = layer.first_expert + layer.experts - 1;
  Slots slots;
  for (std::size_t slot = 0; slot < routing.ids.size(); ++slot) {
    slots.ids.push_back(layer.first_expert + routing.ids[slot] % layer.experts);
    // Not normalised, or top-1 would never show a weight that is lost or applied twice.
    slots.weights.push_back(routing.weights[slot] * (0.6 + 0.17 * static_cast<double>(slot % 7)));
  }
  // Every sample holds the last token, and the last expert lies furthest into the weights.
  if (!slots.ids.empty()) slots.ids.back() = last_expert;
  if (setup.routes == Routes::one_expert) slots.ids.assign(slots.ids.size(), last_expert);
  if (setup.routes == Routes::none) slots.ids.assign(slots.ids.size(), -1);
  if (setup.routes == Routes::staircase) make_staircase(setup, slots);
  if (setup.routes == Routes::scattered) scatter(setup, slots);
  return slots;
}

// A row of a few elements can cancel to nearly nothing, and then no relative error is bounded.
bool needs_positive_inputs(const LayerFields& layer) { return layer.hidden < 8 || layer.inter < 16; }

TensorView as_out_by_in(const Tensor& stored, bool transposed) {
  return transposed && stored.view.given() ? stored.view.transposed(1, 2) : stored.view;
}

template <typename Data>
auto inputs_of(Data& data) {
  std::vector tensors = {&data.gate,      &data.up, &data.down,     &data.gate_bias,    &data.up_bias,
                         &data.down_bias, &data.x,  &data.topk_ids, &data.topk_weights, &data.addend};
  for (auto* scales : {&data.gate_scales, &data.up_scales, &data.down_scales}) {
    tensors.insert(tensors.end(), {&scales->blocks, &scales->zero_points, &scales->globals});
  }
  for (auto* transform : {&data.gate_up_input, &data.down_input}) {
    tensors.insert(tensors.end(), {&transform->order, &transform->pre_scale, &transform->scale});
  }
  return tensors;
}

}  // namespace

LayerData::LayerData(const LayerCase& layer_case, Device where) : setup(layer_case), device(where) {
  const LayerFields& layer = setup.layer;
  const DType io_type = spec().io_type();
  const auto matrices = [&](std::int64_t outputs, std::int64_t inputs, bool transposed, Scales& scales) {
    scales = Scales(setup, device, {layer.experts, outputs, inputs}, transposed);
    inputs = stored_columns(layer.format, inputs);
    if (transposed) std::swap(outputs, inputs);
    return Tensor(device, storage_type(layer.format), {layer.experts, outputs, inputs}, setup.weight_spacing,
                  setup.fence);
  };
  const auto bias = [&](std::int64_t outputs, Biases kind) {
    if (setup.biases != kind && setup.biases != Biases::both) return Tensor();
    return Tensor(device, io_type, {layer.experts, outputs}, setup.weight_spacing, setup.fence);
  };
  const auto rows = [&](DType type, std::int64_t width) {
    return Tensor(device, type, {setup.tokens, width}, setup.batch_spacing, setup.fence);
  };

  if (layer.activation.gated() && setup.layout.separate) {
    gate = matrices(layer.inter, layer.hidden, setup.layout.gate_transposed, gate_scales);
    gate_bias = bias(layer.inter, Biases::gate_up);
  }
  const int up_rows = layer.activation.gated() && !setup.layout.separate ? 2 * layer.inter : layer.inter;
  up = matrices(up_rows, layer.hidden, setup.layout.up_transposed, up_scales);
  up_bias = bias(up_rows, Biases::gate_up);
  down = matrices(layer.hidden, layer.inter, setup.layout.down_transposed, down_scales);
  down_bias = bias(layer.hidden, Biases::down);
  gate_up_input = Transform(setup, device, layer.hidden);
  down_input = Transform(setup, device, layer.inter);
  if (!setup.quantized.unpacked &&
      packing_for(device, layer.format, layer.inter, layer.hidden) != Packing::plain) {
    const auto packed = [&](int outputs, int inputs) {
      return Tensor(device, DType::uint8,
                    {layer.experts, packed_bytes(device, layer.format, outputs, inputs)}, Spacing::packed,
                    setup.fence);
    };
    if (layer.activation.gated()) packed_gate = packed(layer.inter, layer.hidden);
    packed_up = packed(layer.inter, layer.hidden);
    packed_down = packed(layer.hidden, layer.inter);
  }
  x = rows(io_type, layer.hidden);
  topk_ids = rows(setup.id_type, layer.top_k);
  topk_weights = rows(setup.topk_weight_type, layer.top_k);
  if (setup.output == Output::with_addend || setup.output == Output::over_addend) {
    addend = rows(io_type, layer.hidden);
  }
  y = rows(io_type, layer.hidden);
}

LayerData LayerData::drawn(const LayerCase& layer_case, Device where) {
  LayerData data(layer_case, where);
  data.draw();
  return data;
}

void LayerData::draw() {
  const bool positive = needs_positive_inputs(setup.layer);
  std::uint64_t stream = 0;
  const auto fill = [&](Tensor& tensor, float stddev) {
    if (tensor.view.elements() == 0) return;
    bench::fill_normal(device, tensor.view, bench::derive_seed(setup.seed, stream++), stddev);
    if (!positive) return;
    std::vector<double> values = tensor.values();
    for (double& value : values) value = (std::abs(value) + stddev) / 2;
    tensor.assign(values);
  };
  const auto fill_matrices = [&](Tensor& matrices, Scales& scales, float stddev) {
    if (!scales.blocks.view.given()) return fill(matrices, stddev);
    scales.draw_with(matrices, setup.layer.format,
                     {bench::derive_seed(setup.seed, stream++), stddev, positive});
  };
  // These scales keep each sum near its spread, and each expert's output near 1.
  const auto growth = [&](int terms) { return static_cast<float>(positive ? terms : std::sqrt(terms)); };
  fill_matrices(gate, gate_scales, setup.spread / growth(setup.layer.hidden));
  fill_matrices(up, up_scales, setup.spread / growth(setup.layer.hidden));
  fill(gate_bias, setup.spread / 2);
  fill(up_bias, setup.spread / 2);
  const bool squares =
      setup.layer.activation.gated() || setup.layer.activation.kind == Activation::Kind::relu2;
  const float inner_size = squares ? setup.spread * setup.spread / 2 : setup.spread;
  fill_matrices(down, down_scales, 1 / (growth(setup.layer.inter) * inner_size));
  fill(down_bias, 0.5F);
  fill(x, 1);
  fill(addend, 0.5F);
  gate_up_input.draw(setup.layer.input_format, {bench::derive_seed(setup.seed, stream++), 1, positive});
  down_input.draw(setup.layer.input_format, {bench::derive_seed(setup.seed, stream++), inner_size, positive});
  pack_weights();
  const Slots slots = draw_slots(setup);
  topk_ids.assign(slots.ids);
  topk_weights.assign(slots.weights);
}

void LayerData::copy_inputs_from(const LayerData& source) {
  const std::vector<const Tensor*> sources = source.inputs();
  auto next = sources.begin();
  for (Tensor* input : inputs_of(*this)) input->memory.copy_from((*next++)->memory);
  pack_weights();
}

std::vector<const Tensor*> LayerData::inputs() const { return inputs_of(*this); }

void LayerData::pack_weights() {
  if (!packed_up.view.given()) return;
  const LayerFields& layer = setup.layer;
  const ExpertWeights plain = unpacked_weights();
  if (packed_gate.view.given()) pack(device, layer.format, plain.gate, layer.hidden, packed_gate.view);
  pack(device, layer.format, plain.up, layer.hidden, packed_up.view);
  pack(device, layer.format, plain.down, layer.inter, packed_down.view);
}

LayerData LayerData::copy_on(Device where) const {
  LayerData copy(setup, where);
  copy.copy_inputs_from(*this);
  return copy;
}

void LayerData::reset_output(std::uint8_t poison) {
  if (setup.output == Output::over_x) {
    y.memory.copy_from(x.memory);
  } else if (setup.output == Output::over_addend) {
    y.memory.copy_from(addend.memory);
  } else {
    y.memory.poison(poison);
  }
}

ExpertWeights LayerData::unpacked_weights() const {
  const Layout& layout = setup.layout;
  const auto stored = [&](const Tensor& matrices, const Tensor& bias, const Scales& scales, bool transposed) {
    return Projection{.weight = as_out_by_in(matrices, transposed),
                      .bias = bias.view,
                      .scales = as_out_by_in(scales.blocks, transposed),
                      .grid = setup.grid(),
                      .zero_points = as_out_by_in(scales.zero_points, transposed),
                      .global_scales = scales.globals.view};
  };
  ExpertWeights all{stored(gate, gate_bias, gate_scales, layout.gate_transposed),
                    stored(up, up_bias, up_scales, layout.up_transposed),
                    stored(down, down_bias, down_scales, layout.down_transposed)};
  if (!layout.separate && setup.layer.activation.gated()) {
    all = ExpertWeights::fused(all.up, all.down,
                               layout.interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first);
  }
  all.gate_up_input = gate_up_input.view(setup.layer.experts);
  all.down_input = down_input.view(setup.layer.experts);
  return all;
}

ExpertWeights LayerData::weights() const {
  ExpertWeights all = unpacked_weights();
  const auto swap_in = [&](const Tensor& packed, Projection& projection) {
    if (!packed.view.given()) return;
    projection.weight = packed.view;
    projection.packing = Packing::cuda;
    if (setup.layer.format != Format::int4) projection.scales = {};
  };
  swap_in(packed_gate, all.gate);
  swap_in(packed_up, all.up);
  swap_in(packed_down, all.down);
  return all;
}

Batch LayerData::unaliased_batch() const {
  return {x.view, topk_ids.view, topk_weights.view, y.view, addend.view};
}

Batch LayerData::batch() const {
  Batch aliased = unaliased_batch();
  if (setup.output == Output::over_x) aliased.x = y.view;
  if (setup.output == Output::over_addend) aliased.addend = y.view;
  return aliased;
}

}  // namespace moekit::test
