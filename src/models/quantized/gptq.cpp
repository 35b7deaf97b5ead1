// GPTQ: `qweight` [in/8, out] packed along the inputs, `qzeros` [groups, out/8] packed along the outputs,
// `scales` [groups, out] and `g_idx` [in]. With 8 bits, a word holds 4 values.

#include "models/quantized/integers.h"
#include "models/quantized/methods.h"

namespace moekit::models::methods {
namespace {

// `added` goes to each whole word of zero points, so a full field carries into the next, as in GPTQModel.
Matrix read_with(StoredMatrix& stored, const Scheme& scheme, std::uint32_t added) {
  const int bits = bits_of(scheme);
  const int outputs = stored.outputs();
  const int groups = ceil_div(stored.inputs(), scheme.grid.columns);
  const StoredTensor& qweight = stored.at({"qweight"});
  const StoredTensor& qzeros = stored.at({"qzeros"});
  require_type(qweight, {"I32"});
  require_type(qzeros, {"I32"});
  const TensorView words =
      stored.table_as_stored(qweight, DType::int32, ceil_div(stored.inputs() * bits, 32), outputs);
  const TensorView zeros = stored.table_as_stored(qzeros, DType::int32, groups, ceil_div(outputs * bits, 32));
  const auto code = [&](std::int64_t output, std::int64_t input) {
    return field_of([&](auto word) { return entry<std::uint32_t>(words, word, output); }, input, bits);
  };
  const auto zero_point = [&](std::int64_t output, std::int64_t group) {
    return field_of([&](auto word) { return entry<std::uint32_t>(zeros, group, word) + added; }, output,
                    bits);
  };
  return {scheme.format,
          {.weight = repack(stored, scheme, code),
           .scales = read_turned_scales(stored, scheme),
           .grid = scheme.grid,
           .zero_points = needed_zero_points(
               qzeros, stored.make<std::uint8_t>(DType::uint8, outputs, groups, zero_point), scheme)}};
}

// The first version stores each zero point less 1.
Matrix read_v1(StoredMatrix& stored, const Scheme& scheme) {
  return read_with(stored, scheme, scheme.format == Format::int4 ? 0x11111111 : 0x01010101);
}

Matrix read_v2(StoredMatrix& stored, const Scheme& scheme) { return read_with(stored, scheme, 0); }

}  // namespace

std::optional<Scheme> gptq(const JsonField& settings, const JsonField& /*config*/, const std::string& module,
                           CompiledPatterns& patterns) {
  const std::string version = settings["checkpoint_format"].text_or(settings["format"].text_or("gptq"));
  if (version != "gptq" && version != "gptq_v2") {
    refuse_scheme(settings, "gptq (" + version + ")", "the checkpoint formats are gptq and gptq_v2");
  }
  // The keys of `dynamic` are regular expressions: after "-:" they exclude, and otherwise they override.
  JsonField overrides = settings;
  bool excluded = false;
  for (const std::string& key : settings["dynamic"].keys()) {
    const bool excludes = key.starts_with("-:");
    const std::string expression = excludes || key.starts_with("+:") ? key.substr(2) : key;
    if (!patterns.regular(expression, settings.source()).matches(module)) continue;
    excluded = excluded || excludes;
    if (!excludes) overrides = settings["dynamic"][key];
  }
  const auto setting = [&](std::string_view key) {
    return overrides[key].given() ? overrides[key] : settings[key];
  };
  return Scheme{.read = version == "gptq" ? read_v1 : read_v2,
                .format = integer_format(setting("bits"), "gptq"),
                .grid = group_grid(setting("group_size"), 128),
                .zero_points = !setting("sym").flag_or(true),
                .listing = excluded ? Scheme::Listing::excluded : Scheme::Listing::included};
}

}  // namespace moekit::models::methods
