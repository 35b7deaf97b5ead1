#pragma once

#include <array>

#include "support/layer_case.h"

namespace moekit::test {

// The tensors of a case on one device. A new weight format adds its scales here, and draws them in `draw`.
struct LayerData {
  LayerCase setup;
  Device device;
  // As they are stored. Unless the layout is separate, `up` holds the gate's rows too.
  Tensor gate, up, down, gate_bias, up_bias, down_bias;
  Tensor x, topk_ids, topk_weights, addend, y;

  // Every tensor holds poison.
  LayerData(const LayerCase& layer_case, Device where);
  static LayerData drawn(const LayerCase& layer_case, Device where = Device::cpu());

  // Fills the inputs in place, from `setup.seed` and `setup.routes`.
  void draw();
  void copy_inputs_from(const LayerData& source);
  [[nodiscard]] LayerData copy_on(Device where) const;
  // Poisons y, or gives it the contents of the input that it stands in for.
  void reset_output(std::uint8_t poison);

  [[nodiscard]] LayerSpec spec() const { return LayerSpec(setup.layer); }
  [[nodiscard]] ExpertWeights weights() const;
  // With y apart from the inputs, whatever `setup.output` says.
  [[nodiscard]] Batch unaliased_batch() const;
  [[nodiscard]] Batch batch() const;
};

inline constexpr std::array kLayerInputs = {
    &LayerData::gate,         &LayerData::up,        &LayerData::down, &LayerData::gate_bias,
    &LayerData::up_bias,      &LayerData::down_bias, &LayerData::x,    &LayerData::topk_ids,
    &LayerData::topk_weights, &LayerData::addend};

}  // namespace moekit::test
