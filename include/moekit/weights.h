#pragma once

#include <cstdint>

#include "moekit/tensor.h"

namespace moekit {

// Which scale a weight has: that of [output, input] is
// scales[expert, (output + row_offset) / rows, (input + column_offset) / columns].
struct ScaleGrid {
  // A block as large as this spans any matrix.
  static constexpr int kWhole = 1 << 24;

  int rows = 1;
  int columns = kWhole;
  // For a shard, or the up half of a fused tensor, that starts within a block.
  int row_offset = 0;
  int column_offset = 0;

  bool operator==(const ScaleGrid&) const = default;
};

// How 4-bit weights lie in memory.
enum class Packing : std::uint8_t {
  // [experts, out, ⌈in/2⌉], with the even input in the low nibble.
  plain,
  // [experts, bytes], as `pack` makes them for GPUs. FP4 formats then hold their scales too.
  cuda,
};

// One matrix for each expert. Views may have any strides, so stored layouts need no copy.
// A quantised weight stands for (value − zero point)·scale·global scale.
struct Projection {
  TensorView weight{};  // [experts, out, in], or see Packing
  TensorView bias{};    // [experts, out]; optional

  TensorView scales{};  // [experts, blocks of outputs, blocks of inputs]
  ScaleGrid grid{};
  TensorView zero_points{};    // uint8, shaped as `scales`; optional, for int4, where they are otherwise 8
  TensorView global_scales{};  // [experts], fp32; for nvfp4
  Packing packing = Packing::plain;
};

// What is done to a GEMM's input for each expert, in this order. All of it is optional.
struct InputTransform {
  // [experts, in], int32: the weights' i-th column meets input order[i] (GPTQ's activation order).
  TensorView order{};
  // [experts, in], of any float type, by column of the weights: multiplies the input, which is then
  // rounded to the layer's type again (AWQ's `pre_quant_scale`).
  TensorView pre_scale{};
  // [experts], fp32, for the input formats fp8_static and nvfp4. A stride of 0 gives all experts one scale.
  TensorView scale{};
};

// Where the gate's and the up projection's rows lie in a tensor that holds both.
enum class GateUpOrder : std::uint8_t { gate_first, interleaved };

struct ExpertWeights {
  Projection gate{};  // [experts, inter, hidden]; not given if the activation has no gate
  Projection up{};    // [experts, inter, hidden]
  Projection down{};  // [experts, hidden, inter]
  InputTransform gate_up_input{};
  InputTransform down_input{};

  // From `gate_up` [experts, 2·inter, hidden]. For weights stored [experts, in, out], pass
  // `view.transposed(1, 2)`.
  static ExpertWeights fused(const Projection& gate_up, const Projection& down,
                             GateUpOrder order = GateUpOrder::gate_first);
};

}  // namespace moekit
