#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/plan.h"
#include "support/tensor.h"

namespace moekit::test {

// How the experts' matrices are stored. A transposed one is [experts, in, out].
struct Layout {
  std::string_view name;
  bool separate = false;  // The gate has a tensor of its own.
  bool interleaved = false;
  bool gate_transposed = false;  // Read only if `separate`.
  bool up_transposed = false;
  bool down_transposed = false;
};

// The four that checkpoints use for stacked experts.
inline constexpr Layout kStoredLayouts[] = {
    {.name = "default"},
    {.name = "transposed", .up_transposed = true, .down_transposed = true},
    {.name = "interleaved", .interleaved = true},
    {.name = "transposed+interleaved", .interleaved = true, .up_transposed = true, .down_transposed = true},
};
// Those, and separate or mixed ones.
std::vector<Layout> all_layouts();

// Every kind of activation, with the parameters that models give it.
std::vector<Activation> all_activations();

enum class Routes : std::uint8_t {
  uniform,     // Ids repeat within a token if top_k exceeds the experts.
  skewed,      // Most tokens take the first top_k experts.
  one_expert,  // Every slot takes the last expert.
  staircase,   // Expert e takes e slots, for as long as slots last.
  scattered,   // Some slots take identity ids, or ids that are not held here and have NaN weights.
  none,        // Every id is −1.
};

enum class Biases : std::uint8_t { none, gate_up, down, both };
enum class Output : std::uint8_t { plain, with_addend, over_addend, over_x };

// One call of a layer. Its tensors follow from these fields alone.
struct LayerCase {
  LayerFields layer{};
  std::int64_t tokens = 0;
  Routes routes = Routes::uniform;
  Layout layout = kStoredLayouts[0];
  Biases biases = Biases::none;
  Output output = Output::plain;
  Spacing weight_spacing = Spacing::packed;
  Spacing batch_spacing = Spacing::packed;
  DType id_type = DType::int32;
  DType topk_weight_type = DType::fp32;
  std::int64_t chunk_tokens = kDefaultChunkTokens;
  // The standard deviation of the sums that the activation reads.
  float spread = 1;
  std::uint64_t seed = 1;
  Fence fence = Fence::guard_bytes;

  // Leaves out what is as by default.
  [[nodiscard]] std::string describe() const;
};

// A spread at which a good share of the sums pass the limits of all_activations().
inline constexpr float kClampingSpread = 8;

}  // namespace moekit::test
