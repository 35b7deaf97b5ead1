#include "models/quantized/load_mlp.h"

#include "layer/fail.h"
#include "models/quantized/expand.h"
#include "models/quantized/expert_source.h"
#include "moekit/quantize.h"

namespace moekit::models {
namespace {

std::string_view name_of(MlpRole role) {
  return role == MlpRole::routed ? "the routed experts" : "the shared expert";
}

// The user's choice binds the routed experts, and the shared one if its weights go with it.
InputFormat choose_input(const InputScheme& asked, MlpRole role, const LoadOptions& options,
                         LoadedMlp& loaded) {
  const Format format = loaded.fields.format;
  if (options.input_format && (role == MlpRole::routed || goes_with(*options.input_format, format))) {
    return *options.input_format;
  }
  if (asked.unknown.empty() && goes_with(asked.format, format)) return asked.format;
  loaded.notes.push_back(fmt::format(
      "the inputs of {} stay unquantised: the checkpoint asks for {}, which no kernel takes with {} weights",
      name_of(role), asked.unknown.empty() ? name_of(asked.format) : asked.unknown, name_of(format)));
  return InputFormat::plain;
}

}  // namespace

LoadedMlp load_mlp(const MatrixReader& reader, const StoredMlp& mlp, MlpRole role, const LayerFields& fields,
                   const LoadOptions& options, TensorLoader& loader) {
  ExpertSource source(reader, mlp);
  LoadedMlp loaded{.fields = fields, .weights = {}};
  const Format stored = source.format();
  const DType io_type = fields.io_type.value();
  Format& format = loaded.fields.format;
  format = options.format.value_or(stored);

  const std::string mixed = source.mixed_formats();
  if (!mixed.empty() && role == MlpRole::shared) format = format_of(io_type);
  if (!is_quantized(format)) {
    if (!mixed.empty() && !options.format && role == MlpRole::routed) {
      fail<Unsupported>("{}, and a layer's routed experts have one format", mixed);
    }
    loaded.notes.push_back(
        fmt::format("{} converted to {} at load, {}", name_of(role), name_of(format),
                    mixed.empty() ? fmt::format("from {}", name_of(stored)) : "as " + mixed));
    loaded.weights = expand(reader, mlp, io_type, loader);
    return loaded;
  }
  if (is_quantized(stored) && format != stored) {
    fail<Unsupported>("cannot quantise {} to {}: the checkpoint has quantised them to {} already",
                      name_of(role), name_of(format), name_of(stored));
  }

  loaded.fields.input_format = choose_input(source.input(), role, options, loaded);
  loaded.fields.transforms_inputs = source.transforms_inputs();
  const LayerSpec spec(loaded.fields);
  const QuantizedExperts::Source read = [&](int expert) { return source.read(spec, expert); };
  const auto experts = std::make_shared<const QuantizedExperts>(
      is_quantized(stored) ? QuantizedExperts::upload(spec, loader.device(), read)
                           : QuantizedExperts::quantize(spec, loader.device(), read));
  loader.keep(experts);
  loaded.weights = experts->weights();
  if (!is_quantized(stored)) {
    loaded.notes.push_back(
        fmt::format("{} quantised to {} at load, from {}", name_of(role), name_of(format), name_of(stored)));
  }
  if (source.merged_input_scales()) {
    loaded.notes.push_back(
        fmt::format("gate and up of {} have different input scales, and take the larger", name_of(role)));
  }
  return loaded;
}

}  // namespace moekit::models
