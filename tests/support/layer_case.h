#pragma once

#include <cstdint>
#include <optional>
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
inline constexpr Layout kSeparateLayout{.name = "separate", .separate = true};
// Those, and separate or mixed ones.
std::vector<Layout> all_layouts();

// Every kind of activation, with the parameters that models give it.
std::vector<Activation> all_activations();

// fp32, fp16 and bf16.
std::vector<Format> plain_formats();

// A format of quantised weights, and one of inputs that goes with it.
struct Scheme {
  Format format;
  InputFormat input_format;
};
std::vector<Scheme> all_schemes();

// What a quantised case may vary. Unset fields are as `quantize` has them.
struct QuantizedOptions {
  std::optional<ScaleGrid> grid{};
  std::optional<DType> scale_type{};
  bool zero_points = false;
  // These two need LayerFields::transforms_inputs.
  bool order = false;
  std::optional<DType> pre_scale{};
  // All experts have the same input transform, through a stride of 0.
  bool one_transform = false;
  // Leaves 4-bit weights in Packing::plain on every device.
  bool unpacked = false;
};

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
  QuantizedOptions quantized{};

  [[nodiscard]] ScaleGrid grid() const;
  [[nodiscard]] LayerCase in(const Scheme& scheme, DType io_type = DType::bf16) const;
  // Leaves out what is as by default.
  [[nodiscard]] std::string describe() const;
};

// A spread at which a good share of the sums pass the limits of all_activations().
inline constexpr float kClampingSpread = 8;

}  // namespace moekit::test
