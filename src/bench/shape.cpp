#include "bench/shape.h"

#include <algorithm>
#include <array>

#include "layer/check.h"
#include "layer/fail.h"
#include "moekit/model.h"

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

std::int64_t Shape::first_rows() const {
  return std::int64_t{spec->activation.gated() ? 2 : 1} * spec->inter;
}

std::int64_t Shape::expert_bytes() const {
  const std::int64_t weights = (first_rows() + spec->inter) * spec->hidden;
  const std::int64_t biases = bias ? first_rows() + spec->hidden : 0;
  return weights * size_of(storage_type(spec->format)) + biases * size_of(spec.io_type());
}

std::string Shape::describe() const {
  std::string text = (model.empty() ? "" : model + ": ") + spec.describe();
  if (!quantization.empty()) text += fmt::format(" (not the checkpoint's {})", quantization);
  if (bias) text += ", biases";
  if (layout != Layout{}) text += fmt::format(", {}", layout.name());
  if (tp > 1 || ep > 1) text += fmt::format(", one shard of TP {} and EP {}", tp, ep);
  return text;
}

Shape resolve(const ShapeRequest& request) {
  const Model model = request.model ? load_model(*request.model) : Model{};
  const MoeLayer layer = request.model ? model.first_moe_layer() : MoeLayer{};
  LayerFields fields = layer.block.experts;
  fields.experts -= layer.block.routing.fused_shared;
  fields.top_k -= layer.block.routing.fused_shared;
  override_size("--experts", request.experts, kMaxExperts, fields.experts);
  override_size("--top-k", request.top_k, kMaxTopK, fields.top_k);
  override_size("--hidden", request.hidden, kMaxWidth, fields.hidden);
  override_size("--inter", request.inter, kMaxWidth, fields.inter);
  if (request.activation) fields.activation = Activation::parse(*request.activation);
  if (request.format) fields.format = parse_format(*request.format);

  if (fields.identity_ids.count > 0) fields.identity_ids.first = fields.experts;
  const int routed_ids = fields.experts + fields.identity_ids.count;
  if (fields.top_k > routed_ids) fail("top-k, {}, is more than the {} experts", fields.top_k, routed_ids);
  fields.experts = shard_of(fields.experts, "the number of experts", request.ep, "--ep");
  fields.inter = shard_of(fields.inter, "the intermediate size", request.tp, "--tp");
  const Layout layout = Layout::parse(request.layout);
  if (layout.interleaved && !fields.activation.gated()) {
    fail("layout {} interleaves a gate's rows, but activation {} has no gate", layout.name(),
         fields.activation.name());
  }
  return {.spec = LayerSpec(fields),
          .routed_ids = routed_ids,
          .layout = layout,
          .bias = request.bias || layer.expert_biases,
          .model = model.name,
          .quantization = model.quantization,
          .tp = static_cast<int>(request.tp),
          .ep = static_cast<int>(request.ep)};
}

}  // namespace moekit::bench
