// AMD's Quark, for FP8 and MXFP4: `layer_quant_config` overrides `global_quant_config` by module.

#include <fmt/core.h>

#include "models/quantized/methods.h"
#include "models/quantized/minifloats.h"

namespace moekit::models::methods {
namespace {

// As "fp4 per_group". A list stands for several stages of quantisation.
std::string kind_of(const JsonField& tensor) {
  if (tensor.is_list()) return "several stages";
  return fmt::format("{} {}", tensor["dtype"].text(), tensor["qscheme"].text_or("per_tensor"));
}

bool is_mxfp4(const JsonField& tensor) {
  return kind_of(tensor) == "fp4 per_group" && group_grid(tensor["group_size"], 32).columns == 32;
}

Format weight_format(const JsonField& weight) {
  if (is_mxfp4(weight)) return Format::mxfp4;
  const std::string kind = kind_of(weight);
  if (kind == "fp8_e4m3 per_tensor") return Format::fp8_tensor;
  if (kind == "fp8_e4m3 per_channel") return Format::fp8_channel;
  refuse_scheme(weight, fmt::format("quark ({})", kind), "its types are MXFP4, and FP8 by tensor or channel");
}

InputScheme input_scheme(const JsonField& inputs) {
  if (!inputs.given()) return {};
  if (is_mxfp4(inputs)) return {InputFormat::mxfp4};
  const std::string kind = kind_of(inputs);
  if (kind == "fp8_e4m3 per_channel") return {InputFormat::fp8_token};
  if (kind == "fp8_e4m3 per_tensor" && !inputs["is_dynamic"].flag_or(false)) return {InputFormat::fp8_static};
  return {.unknown = kind};
}

}  // namespace

std::optional<Scheme> quark(const JsonField& settings, const JsonField& /*config*/, const std::string& module,
                            CompiledPatterns& /*patterns*/) {
  JsonField chosen = settings["global_quant_config"];
  for (const std::string& pattern : settings["layer_quant_config"].keys()) {
    if (ModulePattern::wildcards(pattern).matches(module)) chosen = settings["layer_quant_config"][pattern];
  }
  if (!chosen["weight"].given()) return {};
  return Scheme{.read = read_minifloats,
                .format = weight_format(chosen["weight"]),
                .input = input_scheme(chosen["input_tensors"])};
}

}  // namespace moekit::models::methods
