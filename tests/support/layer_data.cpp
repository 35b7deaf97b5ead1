#include "support/layer_data.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "bench/random.h"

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

}  // namespace

LayerData::LayerData(const LayerCase& layer_case, Device where) : setup(layer_case), device(where) {
  const LayerFields& layer = setup.layer;
  const DType io_type = spec().io_type();
  const auto matrices = [&](std::int64_t outputs, std::int64_t inputs, bool transposed) {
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
    gate = matrices(layer.inter, layer.hidden, setup.layout.gate_transposed);
    gate_bias = bias(layer.inter, Biases::gate_up);
  }
  const int up_rows = layer.activation.gated() && !setup.layout.separate ? 2 * layer.inter : layer.inter;
  up = matrices(up_rows, layer.hidden, setup.layout.up_transposed);
  up_bias = bias(up_rows, Biases::gate_up);
  down = matrices(layer.hidden, layer.inter, setup.layout.down_transposed);
  down_bias = bias(layer.hidden, Biases::down);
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
  // These scales keep each sum near its spread, and each expert's output near 1.
  const auto growth = [&](int terms) { return static_cast<float>(positive ? terms : std::sqrt(terms)); };
  fill(gate, setup.spread / growth(setup.layer.hidden));
  fill(up, setup.spread / growth(setup.layer.hidden));
  fill(gate_bias, setup.spread / 2);
  fill(up_bias, setup.spread / 2);
  const bool squares =
      setup.layer.activation.gated() || setup.layer.activation.kind == Activation::Kind::relu2;
  fill(down, 1 / (growth(setup.layer.inter) * (squares ? setup.spread * setup.spread / 2 : setup.spread)));
  fill(down_bias, 0.5F);
  fill(x, 1);
  fill(addend, 0.5F);
  const Slots slots = draw_slots(setup);
  topk_ids.assign(slots.ids);
  topk_weights.assign(slots.weights);
}

void LayerData::copy_inputs_from(const LayerData& source) {
  for (const auto input : kLayerInputs) (this->*input).memory.copy_from((source.*input).memory);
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

ExpertWeights LayerData::weights() const {
  const Layout& layout = setup.layout;
  const ExpertWeights stored{{as_out_by_in(gate, layout.gate_transposed), gate_bias.view},
                             {as_out_by_in(up, layout.up_transposed), up_bias.view},
                             {as_out_by_in(down, layout.down_transposed), down_bias.view}};
  if (layout.separate || !setup.layer.activation.gated()) return stored;
  return ExpertWeights::fused(stored.up, stored.down,
                              layout.interleaved ? GateUpOrder::interleaved : GateUpOrder::gate_first);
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
