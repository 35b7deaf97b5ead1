// compressed-tensors: `config_groups` give each its `targets` a scheme for weights and one for activations.

#include <fmt/core.h>

#include <array>
#include <cctype>

#include "models/quantized/integers.h"
#include "models/quantized/methods.h"
#include "models/quantized/minifloats.h"

namespace moekit::models::methods {
namespace {

constexpr std::array<std::string_view, 8> kStorages = {
    "float-quantized",      "int-quantized",        "naive-quantized", "pack-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"};

[[noreturn]] void refuse(const JsonField& settings, std::string_view what, std::string_view instead) {
  refuse_scheme(settings, fmt::format("compressed-tensors ({})", what), instead);
}

// `weight_packed` is int32 [out, in/8], or in/4 with 8 bits.
Matrix read_integers(StoredMatrix& stored, const Scheme& scheme) {
  const StoredTensor* const packed = stored.find({"weight_packed"});
  if (packed == nullptr) return read_signed_bytes(stored, scheme);
  require_type(*packed, {"I32"});
  const int bits = bits_of(scheme);
  const int row_words = ceil_div(stored.inputs() * bits, 32);
  const TensorView words = stored.table_as_stored(*packed, DType::int32, stored.outputs(), row_words);
  const auto code = [&](std::int64_t output, std::int64_t input) {
    return field_of([&](auto word) { return entry<std::uint32_t>(words, output, word); }, input, bits);
  };
  const TensorView bytes(words.data, DType::uint8, {1, stored.outputs(), 4 * row_words});
  const bool as_stored = bits == 4 && read_input_order(stored, scheme).empty();
  return {
      scheme.format,
      {.weight = as_stored ? bytes.slice(2, 0, ceil_div(stored.inputs(), 2)) : repack(stored, scheme, code),
       .scales = read_group_scales(stored, scheme),
       .grid = scheme.grid,
       .zero_points = read_weight_zero_points(stored, scheme)}};
}

// How weights or activations are quantised.
struct Arguments {
  explicit Arguments(const JsonField& field)
      : type(field["type"].text_or("int")),
        bits(field["num_bits"].integer_or(8, 1, 64)),
        group(group_grid(field["group_size"], -1).columns),
        strategy(field["strategy"].text_or(group == ScaleGrid::kWhole ? "tensor" : "group")),
        symmetric(field["symmetric"].flag_or(true)) {}

  [[nodiscard]] bool is_float(int width) const { return type == "float" && bits == width && symmetric; }
  [[nodiscard]] bool grouped() const { return strategy == "group" || strategy == "tensor_group"; }
  [[nodiscard]] bool grouped_by(int size) const { return grouped() && group == size; }
  [[nodiscard]] std::string describe() const {
    return fmt::format("{}{}-bit {} by {}{}", symmetric ? "" : "asymmetric ", bits, type, strategy,
                       grouped() ? fmt::format(" of {}", group) : "");
  }

  std::string type;
  int bits;
  int group;
  std::string strategy;
  bool symmetric;
};

Scheme weight_scheme(const JsonField& field) {
  const Arguments weights(field);
  const ScaleGrid groups{1, weights.grouped() ? weights.group : ScaleGrid::kWhole};
  if (weights.type == "int" && weights.strategy != "block") {
    return {read_integers, integer_format(field["num_bits"], "compressed-tensors"), groups,
            !weights.symmetric};
  }
  if (weights.is_float(4) && weights.grouped_by(16)) return {read_minifloats, Format::nvfp4};
  if (weights.is_float(4) && weights.grouped_by(32)) return {read_minifloats, Format::mxfp4};
  if (weights.is_float(8)) {
    if (weights.strategy == "tensor") return {read_minifloats, Format::fp8_tensor};
    if (weights.strategy == "channel") return {read_minifloats, Format::fp8_channel};
    if (weights.strategy == "block")
      return {read_minifloats, Format::fp8, block_grid(field["block_structure"])};
    if (weights.grouped())
      return {read_minifloats, weights.group == 32 ? Format::mxfp8 : Format::fp8, groups};
  }
  refuse(field, weights.describe(), "the types are FP8, MXFP8, MXFP4, NVFP4, INT8 and INT4");
}

InputScheme input_scheme(const JsonField& field, Format weights) {
  if (!field.given()) return {};
  const Arguments inputs(field);
  if (inputs.is_float(4) && inputs.grouped_by(16)) return {InputFormat::nvfp4};
  if (inputs.is_float(4) && inputs.grouped_by(32)) return {InputFormat::mxfp4};
  if (inputs.is_float(8)) {
    const bool mx_weights = weights == Format::mxfp8 || weights == Format::mxfp4;
    if (inputs.grouped()) return fp8_inputs_by_group(inputs.group, mx_weights && inputs.group == 32);
    if (inputs.strategy == "token") return {InputFormat::fp8_token};
    if (inputs.strategy == "tensor" && !field["dynamic"].flag_or(false)) return {InputFormat::fp8_static};
  }
  return {.unknown = inputs.describe()};
}

enum class Match : std::uint8_t { none, by_class, by_expression, by_name };

Match match_of(const JsonField& target, const std::string& module, CompiledPatterns& patterns) {
  const std::string text = target.text();
  if (!text.empty() && std::isupper(static_cast<unsigned char>(text.front())) != 0) {
    return text.ends_with("Linear") || text.ends_with("Experts") ? Match::by_class : Match::none;
  }
  if (!patterns.read(target).matches(module)) return Match::none;
  return text.starts_with("re:") ? Match::by_expression : Match::by_name;
}

void require_known_storage(const JsonField& storage) {
  if (!storage.given() || std::ranges::count(kStorages, storage.text()) > 0) return;
  refuse(storage, storage.text(), "the weights must be compressed as FP8, FP4, INT8 or INT4");
}

}  // namespace

std::optional<Scheme> compressed_tensors(const JsonField& settings, const JsonField& /*config*/,
                                         const std::string& module, CompiledPatterns& patterns) {
  const std::string sparsity = settings["sparsity_config"]["format"].text_or("dense");
  if (sparsity != "dense") refuse(settings, sparsity, "sparse weights must be stored dense");
  if (!settings["transform_config"]["config_groups"].keys().empty()) {
    refuse(settings, "transform_config", "rotations of the activations are not computed");
  }
  const JsonField groups = settings["config_groups"];
  const std::vector<std::string> names = groups.keys();
  // An only group also serves modules that were renamed after its targets were written.
  std::optional<JsonField> group;
  if (names.size() == 1) group = groups[names.front()];
  Match best = Match::none;
  for (const std::string& name : names) {
    for (const JsonField& target : groups[name]["targets"].list()) {
      const Match match = match_of(target, module, patterns);
      if (match > best) group = groups[name];
      best = std::max(best, match);
    }
  }
  if (!group || !(*group)["weights"].given()) return {};
  require_known_storage((*group)["format"].given() ? (*group)["format"] : settings["format"]);
  Scheme scheme = weight_scheme((*group)["weights"]);
  scheme.input = input_scheme((*group)["input_activations"], scheme.format);
  if (best == Match::none) scheme.listing = Scheme::Listing::unmentioned;
  return scheme;
}

}  // namespace moekit::models::methods
