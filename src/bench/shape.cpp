#include "bench/shape.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "layer/check.h"
#include "layer/fail.h"
#include "layer/projection.h"
#include "moekit/model.h"
#include "moekit/parallel.h"

namespace moekit::bench {
namespace {

constexpr std::array<std::pair<std::string_view, Layout>, 4> kLayouts = {{
    {"default", {}},
    {"transposed", {.transposed = true}},
    {"interleaved", {.interleaved = true}},
    {"transposed_interleaved", {.transposed = true, .interleaved = true}},
}};

// `size` is the model's, or 0 without one.
void override_size(std::string_view flag, std::optional<std::int64_t> given, int highest, int& size) {
  if (!given) {
    if (size == 0)
      fail("{} is missing: give --model, or all of --experts, --top-k, --hidden and --inter", flag);
    return;
  }
  check_range(flag, *given, 1, highest);
  size = static_cast<int>(*given);
}

int shard_of(int size, std::string_view what, std::int64_t ranks, std::string_view flag) {
  check_range(flag, ranks, 1, kMaxWidth);
  if (size % ranks != 0) fail("{} {} does not divide {}, {}", flag, ranks, what, size);
  return static_cast<int>(size / ranks);
}

void keep_first_shard(const ShapeRequest& request, LayerFields& fields) {
  if (request.may_be_uneven) {
    const Shard first(LayerSpec(fields),
                      {.tp = static_cast<int>(request.tp), .ep = static_cast<int>(request.ep)});
    fields.experts = first.spec()->experts;
    fields.inter = first.spec()->inter;
  } else {
    fields.experts = shard_of(fields.experts, "the number of experts", request.ep, "--ep");
    fields.inter = shard_of(fields.inter, "the intermediate size", request.tp, "--tp");
  }
}

int parse_group_size(std::string_view text) {
  if (text == "row") return ScaleGrid::kWhole;
  int size = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), size);
  if (error != std::errc{} || end != text.end() || size < 1 || size > kMaxWidth || size % 32 != 0) {
    fail("--group-size must be a multiple of 32 up to {}, or row, got '{}'", kMaxWidth, text);
  }
  return size;
}

QuantizeOptions resolve_groups(const ShapeRequest& request, Format format) {
  const bool grouped = format == Format::int8 || format == Format::int4;
  if (request.group_size && !grouped) fail("--group-size is for int8 and int4, not {}", name_of(format));
  if (request.zero_points && format != Format::int4)
    fail("--zero-points is for int4, not {}", name_of(format));
  if (!grouped) return {};
  return {
      .group_size = request.group_size ? parse_group_size(*request.group_size) : usual_grid(format).columns,
      .zero_points = request.zero_points};
}

DType parse_io_type(std::string_view name) {
  for (const DType type : {DType::bf16, DType::fp16, DType::fp32}) {
    if (name == name_of(type)) return type;
  }
  fail("--io-type must be bf16, fp16 or fp32, got '{}'", name);
}

void resolve_formats(const ShapeRequest& request, LayerFields& fields) {
  const bool fp16_model = fields.format == Format::fp16;
  if (request.format) fields.format = parse_format(*request.format);
  if (request.input_format) {
    fields.input_format = parse_input_format(*request.input_format);
  } else if (fields.format == Format::fp8) {
    fields.input_format = InputFormat::fp8_block;
  }
  if (request.io_type) {
    fields.io_type = parse_io_type(*request.io_type);
  } else if (fp16_model && is_quantized(fields.format)) {
    fields.io_type = DType::fp16;
  }
}

// Without --format, a quantised config's scheme fills in whatever the user left open.
ShapeRequest with_declared(ShapeRequest request, const std::optional<DeclaredFormats>& declared) {
  if (request.format || !declared) return request;
  request.format = name_of(declared->format);
  if (!request.input_format) request.input_format = name_of(declared->input_format);
  if (const int size = declared->group_size; size > 0 && !request.group_size) {
    request.group_size = size == ScaleGrid::kWhole ? "row" : std::to_string(size);
  }
  request.zero_points = request.zero_points || declared->zero_points;
  return request;
}

}  // namespace

Layout Layout::parse(std::string_view name) {
  for (const auto& [known, layout] : kLayouts) {
    if (known == name) return layout;
  }
  fail("a layout is default, transposed, interleaved or transposed_interleaved, got '{}'", name);
}

std::string_view Layout::name() const {
  return std::ranges::find(kLayouts, *this, &std::pair<std::string_view, Layout>::second)->first;
}

Shape Shape::whole() const {
  LayerFields fields = *spec;
  fields.experts = whole_experts();
  fields.inter = whole_inter;
  Shape all = *this;
  all.spec = LayerSpec(fields);
  return all;
}

std::int64_t Shape::first_rows() const {
  return std::int64_t{spec->activation.gated() ? 2 : 1} * spec->inter;
}

std::int64_t Shape::expert_bytes() const {
  const auto matrix_bytes = [&](std::int64_t outputs, std::int64_t inputs) {
    if (!is_quantized(spec->format)) return outputs * inputs * size_of(storage_type(spec->format));
    const QuantizedTensors tensors =
        quantized_layout(spec->format, TensorView(nullptr, DType::bf16, {1, outputs, inputs}), groups);
    std::int64_t bytes = 0;
    for (const auto& tensor : {tensors.weight, tensors.scales, tensors.zero_points, tensors.global_scales}) {
      if (tensor.given()) bytes += tensor.elements() * size_of(tensor.dtype);
    }
    return bytes;
  };
  const std::int64_t biases = bias ? first_rows() + spec->hidden : 0;
  return first_rows() / spec->inter * matrix_bytes(spec->inter, spec->hidden) +
         matrix_bytes(spec->hidden, spec->inter) + biases * size_of(spec.io_type());
}

std::string Shape::describe() const {
  std::string text = (model.empty() ? "" : model + ": ") + spec.describe();
  if (groups.group_size == ScaleGrid::kWhole) {
    text += ", a scale for each row";
  } else if (groups.group_size > 0) {
    text += fmt::format(", groups of {}", groups.group_size);
  }
  if (groups.zero_points) text += " with zero points";
  if (!quantization.empty()) text += fmt::format(" (not the checkpoint's {})", quantization);
  if (bias) text += ", biases";
  if (layout != Layout{}) text += fmt::format(", {}", layout.name());
  if (tp > 1 || ep > 1) text += fmt::format(", one shard of TP {} and EP {}", tp, ep);
  return text;
}

Shape resolve(const ShapeRequest& given) {
  const Model model = given.model ? load_model(*given.model) : Model{};
  static constexpr MoeLayer kNoModel{};
  const MoeLayer& layer =
      given.model ? model.layer(given.layer.value_or(model.moe_layers().front())) : kNoModel;
  const ShapeRequest request = with_declared(given, layer.quantized);
  LayerFields fields = layer.block.experts;
  override_size("--experts", request.experts, kMaxExperts, fields.experts);
  override_size("--top-k", request.top_k, kMaxTopK, fields.top_k);
  override_size("--hidden", request.hidden, kMaxWidth, fields.hidden);
  override_size("--inter", request.inter, kMaxWidth, fields.inter);
  if (request.activation) fields.activation = Activation::parse(*request.activation);
  resolve_formats(request, fields);

  if (fields.identity_ids.count > 0) fields.identity_ids.first = fields.experts;
  const int routed_ids = fields.experts + fields.identity_ids.count;
  if (fields.top_k > routed_ids) fail("top-k, {}, is more than the {} experts", fields.top_k, routed_ids);
  const int whole_inter = fields.inter;
  keep_first_shard(request, fields);
  const Layout layout = Layout::parse(request.layout);
  if (layout.interleaved && !fields.activation.gated()) {
    fail("layout {} interleaves a gate's rows, but activation {} has no gate", layout.name(),
         fields.activation.name());
  }
  if (layout != Layout{} && is_quantized(fields.format)) {
    fail("layout {} is for plain weights: {} ones are brought into one layout as they load", layout.name(),
         name_of(fields.format));
  }
  return {
      .spec = LayerSpec(fields),
      .routed_ids = routed_ids,
      .layout = layout,
      .bias = request.bias || layer.expert_biases,
      .groups = resolve_groups(request, fields.format),
      .model = model.name,
      .quantization = layer.quantized && layer.quantized->format == fields.format ? "" : model.quantization,
      .tp = static_cast<int>(request.tp),
      .ep = static_cast<int>(request.ep),
      .whole_inter = whole_inter};
}

}  // namespace moekit::bench
