#include "support/layer_case.h"

#include <fmt/core.h>

#include <initializer_list>

#include "layer/projection.h"

namespace moekit::test {
namespace {

template <typename Enum>
std::string_view pick(Enum value, std::initializer_list<std::string_view> names) {
  return names.begin()[static_cast<int>(value)];
}

std::string describe_options(const QuantizedOptions& options) {
  std::string text;
  if (const auto& grid = options.grid) {
    text += fmt::format(", blocks of {}×{} at offsets {} and {}", grid->rows, grid->columns, grid->row_offset,
                        grid->column_offset);
  }
  if (options.scale_type) text += fmt::format(", {} scales", name_of(*options.scale_type));
  if (options.zero_points) text += ", zero points";
  if (options.order) text += ", input order";
  if (options.pre_scale) text += fmt::format(", {} pre_scale", name_of(*options.pre_scale));
  if (options.one_transform) text += ", one input transform";
  if (options.unpacked) text += ", unpacked";
  return text;
}

}  // namespace

std::vector<Layout> all_layouts() {
  std::vector<Layout> layouts(std::begin(kStoredLayouts), std::end(kStoredLayouts));
  layouts.push_back(kSeparateLayout);
  layouts.push_back({.name = "separate+transposed",
                     .separate = true,
                     .gate_transposed = true,
                     .up_transposed = true,
                     .down_transposed = true});
  layouts.push_back({.name = "only gate transposed", .separate = true, .gate_transposed = true});
  layouts.push_back({.name = "only down transposed", .down_transposed = true});
  return layouts;
}

std::vector<Activation> all_activations() {
  using Kind = Activation::Kind;
  std::vector<Activation> activations;
  for (const char* name : {"clamped_swiglu:alpha=1.702,beta=1,limit=7", "clamped_swiglu:limit=10",
                           "step_swiglu:limit=7", "situ:gate_cap=4,up_cap=25", "situ:gate_cap=4"}) {
    activations.push_back(Activation::parse(name));
  }
  for (const Kind kind : Activation::kinds()) {
    if (kind != Kind::step_swiglu && kind != Kind::situ) activations.push_back({.kind = kind});
  }
  return activations;
}

std::vector<Format> plain_formats() {
  std::vector<Format> formats = all_formats();
  std::erase_if(formats, is_quantized);
  return formats;
}

std::vector<Scheme> all_schemes() {
  std::vector<Scheme> schemes;
  for (const Format format : all_formats()) {
    if (!is_quantized(format)) continue;
    for (const InputFormat input_format : input_formats_for(format))
      schemes.push_back({format, input_format});
  }
  return schemes;
}

ScaleGrid LayerCase::grid() const { return quantized.grid.value_or(usual_grid(layer.format)); }

LayerCase LayerCase::in(const Scheme& scheme, DType io_type) const {
  LayerCase setup = *this;
  setup.layer.format = scheme.format;
  setup.layer.input_format = scheme.input_format;
  setup.layer.io_type = io_type;
  return setup;
}

std::string LayerCase::describe() const {
  std::string text =
      fmt::format("{}, {} tokens, {} layout", LayerSpec(layer).describe(), tokens, layout.name);
  text += describe_options(quantized);
  text += pick(routes, {"", ", skewed", ", one expert", ", staircase", ", scattered ids", ", no live id"});
  text += pick(biases, {"", ", gate and up biases", ", down bias", ", biases"});
  text += pick(output, {"", ", addend", ", y is the addend", ", y is x"});
  text += pick(weight_spacing, {"", ", padded weights", ", misaligned weights"});
  text += pick(batch_spacing, {"", ", padded batch", ", misaligned batch"});
  if (layer.first_expert > 0) text += fmt::format(", first expert {}", layer.first_expert);
  if (layer.identity_ids.count > 0) {
    text += fmt::format(", {} identity ids from {}", layer.identity_ids.count, layer.identity_ids.first);
  }
  if (layer.weight_on_input) text += ", weight on input";
  if (id_type != DType::int32) text += fmt::format(", {} ids", name_of(id_type));
  if (topk_weight_type != DType::fp32) text += fmt::format(", {} topk_weights", name_of(topk_weight_type));
  if (chunk_tokens != kDefaultChunkTokens) text += fmt::format(", chunks of {}", chunk_tokens);
  if (spread != 1) text += fmt::format(", spread {}", spread);
  if (seed != 1) text += fmt::format(", seed {}", seed);
  return text;
}

}  // namespace moekit::test
