// NVIDIA's ModelOpt: `quant_algo` names the scheme, for the whole model or for each of `quantized_layers`.

#include <fmt/core.h>
#include <strings.h>

#include <array>

#include "layer/projection.h"
#include "models/quantized/integers.h"
#include "models/quantized/methods.h"
#include "models/quantized/minifloats.h"

namespace moekit::models::methods {
namespace {

// `weight` is [out/2, in] in two's complement, with the even output in the low nibble. W4A8's
// `weight_scale_2` is no factor of the weights: it serves kernels that round them again, to FP8.
Matrix read_int4(StoredMatrix& stored, const Scheme& scheme) {
  require_type(stored.values(), {"U8", "I8"});
  const TensorView pairs =
      stored.table_as_stored(stored.values(), DType::uint8, ceil_div(stored.outputs(), 2), stored.inputs());
  const auto code = [&](std::int64_t output, std::int64_t input) {
    return ((entry<std::uint8_t>(pairs, output >> 1, input) >> 4 * (output & 1)) & 15U) ^ 8U;
  };
  return {scheme.format,
          {.weight = repack(stored, scheme, code),
           .scales = read_group_scales(stored, scheme),
           .grid = scheme.grid}};
}

struct Algorithm {
  std::string_view name;
  ReadMatrix read;
  Format format;
  InputFormat input = InputFormat::plain;
  std::string_view unknown_input{};
};

constexpr std::array kAlgorithms = {
    Algorithm{"FP8", read_minifloats, Format::fp8_tensor, InputFormat::fp8_static},
    Algorithm{"FP8_PER_CHANNEL_PER_TOKEN", read_minifloats, Format::fp8_channel, InputFormat::fp8_token},
    Algorithm{"FP8_PB_WO", read_minifloats, Format::fp8},
    Algorithm{"MXFP8", read_minifloats, Format::mxfp8, InputFormat::mxfp8},
    Algorithm{"MXFP4", read_minifloats, Format::mxfp4, InputFormat::mxfp4},
    Algorithm{"W4A16_MXFP4", read_minifloats, Format::mxfp4},
    Algorithm{"W4A8_MXFP4_FP8", read_minifloats, Format::mxfp4, InputFormat::fp8_static},
    Algorithm{"NVFP4", read_minifloats, Format::nvfp4, InputFormat::nvfp4},
    Algorithm{"NVFP4_AWQ", read_minifloats, Format::nvfp4, InputFormat::nvfp4},
    Algorithm{"W4A16_NVFP4", read_minifloats, Format::nvfp4},
    Algorithm{"W4A16_AWQ", read_int4, Format::int4},
    Algorithm{"W4A8_AWQ", read_int4, Format::int4, InputFormat::fp8_static},
    Algorithm{"W8A16", read_signed_bytes, Format::int8},
    Algorithm{"W8A8_SQ_PER_CHANNEL", read_signed_bytes, Format::int8, InputFormat::plain, "8-bit int"}};

ScaleGrid grid_of(Format format, const JsonField& settings) {
  if (format == Format::mxfp8) return usual_grid(format);
  if (format != Format::int4 && format != Format::fp8) return {};
  const ScaleGrid groups = group_grid(settings["group_size"], 128);
  return format == Format::fp8 ? ScaleGrid{groups.columns, groups.columns} : groups;
}

Scheme scheme_of(const JsonField& settings) {
  const std::string name = settings["quant_algo"].text();
  std::string known;
  for (const Algorithm& algorithm : kAlgorithms) {
    known += fmt::format("{}{}", known.empty() ? "" : ", ", algorithm.name);
    if (strcasecmp(std::string(algorithm.name).c_str(), name.c_str()) != 0) continue;
    return {.read = algorithm.read,
            .format = algorithm.format,
            .grid = grid_of(algorithm.format, settings),
            .input = {algorithm.input, std::string(algorithm.unknown_input)}};
  }
  refuse_scheme(settings, fmt::format("modelopt ({})", name), "the algorithms are " + known);
}

}  // namespace

std::optional<Scheme> modelopt(const JsonField& settings, const JsonField& /*config*/,
                               const std::string& module, CompiledPatterns& /*patterns*/) {
  if (settings["quant_algo"].text() != "MIXED_PRECISION") return scheme_of(settings);
  // An entry names the module, or one that holds it.
  const JsonField layers = settings["quantized_layers"];
  for (std::size_t end = module.size(); end != std::string::npos && end > 0;
       end = module.rfind('.', end - 1)) {
    if (const JsonField layer = layers[module.substr(0, end)]; layer.given()) return scheme_of(layer);
  }
  return {};
}

}  // namespace moekit::models::methods
