#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "array.h"

// The arguments of the operator behind `fused_experts`, before any check. See _experts_operator.py.
namespace moekit::python {

// A QuantizedWeight's outputs, inputs, the four fields of its ScaleGrid, and 1 if it is packed.
inline constexpr int kLayoutSize = 7;
using Layout = std::array<int, kLayoutSize>;

// A QuantizedWeight's scales, zero points and global scales; or an InputTransform's order, pre-scale and
// scale.
using Extras = std::array<Array, 3>;

// The places of the weights in `extras` and `layouts`, and those of the transforms in `extras`.
enum Part : std::uint8_t { kGateUp, kUp, kDown, kGateUpInput, kDownInput };

struct ExpertsTensors {
  Array x{};
  Array topk_ids{};
  Array topk_weights{};
  Array addend{};
  // With `w_up`, `w_gate_up` holds the gate alone, and so does `b_gate_up` with `b_up`.
  Array w_gate_up{};
  Array w_up{};
  Array w_down{};
  Array b_gate_up{};
  Array b_up{};
  Array b_down{};
  std::array<Extras, kDownInput + 1> extras{};
};

using Text = std::optional<std::string_view>;

struct ExpertsOptions {
  std::string_view activation{};
  bool transposed = false;
  bool interleaved = false;
  bool weight_on_input = false;
  std::int64_t first_expert = 0;
  std::int64_t first_identity = 0;
  std::int64_t identity_count = 0;
  Text tactic{};
  std::optional<std::int64_t> chunk_tokens{};
  bool batch_invariant = false;
  // These three are for quantised weights.
  Text format{};
  Text input_format{};
  std::array<Layout, kDown + 1> layouts{};
};

}  // namespace moekit::python
