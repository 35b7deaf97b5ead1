// `quant_method: fp8` and `mxfp8`, as DeepSeek, Qwen, MiniMax, Mistral and transformers write them.

#include "layer/projection.h"
#include "models/quantized/methods.h"
#include "models/quantized/minifloats.h"

namespace moekit::models::methods {

std::optional<Scheme> fp8(const JsonField& settings, const JsonField& config, const std::string& module,
                          CompiledPatterns& /*patterns*/) {
  const std::string type = settings["fmt"].text_or("e4m3");
  if (type != "e4m3" && type != "float8_e4m3fn")
    refuse_scheme(settings, "fp8 (" + type + ")", "FP8 must be E4M3");
  Scheme scheme{.read = read_minifloats, .format = Format::fp8_tensor, .input = {InputFormat::fp8_token}};
  const JsonField blocks = settings["weight_block_size"];
  const ScaleGrid mx = usual_grid(Format::mxfp8);
  if (blocks.given() || settings["quant_method"].text() == "mxfp8") {
    scheme.grid = blocks.given() ? block_grid(blocks) : mx;
    scheme.format = scheme.grid == mx ? Format::mxfp8 : Format::fp8;
    const JsonField scales = settings["scale_fmt"];
    const bool power_of_two = scheme.grid == mx || (scales.given() && scales.choice({"float", "ue8m0"}) == 1);
    scheme.input = fp8_inputs_by_group(scheme.grid.columns, power_of_two);
  }
  const JsonField activations = settings["activation_scheme"];
  if (activations.given() && activations.choice({"dynamic", "static"}) == 1) {
    scheme.input = {InputFormat::fp8_static};
  }
  // DeepSeek-V4's routed experts.
  const JsonField experts =
      config["expert_dtype"].given() ? config["expert_dtype"] : settings["expert_dtype"];
  if (experts.text_or("") == "fp4" && module.find(".experts.") != std::string::npos) {
    scheme.format = Format::mxfp4;
  }
  return scheme;
}

}  // namespace moekit::models::methods
