#pragma once

#include <vector>

#include "support/layer_case.h"
#include "support/quantized_data.h"

namespace moekit::test {

// The tensors of a case on one device.
struct LayerData {
  LayerCase setup;
  Device device;
  // As they are stored. Unless the layout is separate, `up` holds the gate's rows too.
  Tensor gate, up, down, gate_bias, up_bias, down_bias;
  Scales gate_scales, up_scales, down_scales;
  Transform gate_up_input, down_input;
  // Given if the device's kernels read 4-bit weights packed. `draw` and `copy_inputs_from` pack them.
  Tensor packed_gate, packed_up, packed_down;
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
  // For a plan.
  [[nodiscard]] ExpertWeights weights() const;
  // For the reference.
  [[nodiscard]] ExpertWeights unpacked_weights() const;
  // With y apart from the inputs, whatever `setup.output` says.
  [[nodiscard]] Batch unaliased_batch() const;
  [[nodiscard]] Batch batch() const;
  // All but the packed weights, which only some devices have.
  [[nodiscard]] std::vector<const Tensor*> inputs() const;

 private:
  void pack_weights();
};

}  // namespace moekit::test
