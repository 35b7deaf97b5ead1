#include "plan/table_aiter.h"

#include <fmt/core.h>

#include <array>

#include "layer/fail.h"

namespace moekit::aiter {
namespace {

constexpr std::array<std::string_view, 12> kShapeColumns = {
    "token", "model_dim", "inter_dim", "expert", "topk",     "act_type",
    "dtype", "q_dtype_a", "q_dtype_w", "q_type", "use_g1u1", "doweight_stage1"};

// A tensor's type and the granularity of its scales, and what they are called as weights and as inputs.
struct Scheme {
  std::string_view type;
  std::string_view scaling;
  std::string_view format;
  std::string_view input_format;
};

constexpr std::array kSchemes = {
    Scheme{"float8_e4m3fn", "per_Tensor", "fp8_tensor", "fp8_static"},
    Scheme{"float8_e4m3fn", "per_Token", "fp8_channel", "fp8_token"},
    Scheme{"float8_e4m3fn", "per_1x128", "fp8", "fp8_block"},
    Scheme{"float8_e4m3fn", "per_128x128", "fp8", "fp8_block"},
    Scheme{"float8_e4m3fn", "per_1x32", "mxfp8", "mxfp8"},
    Scheme{"float4_e2m1fn_x2", "per_1x32", "mxfp4", "mxfp4"},
    Scheme{"int8", "per_Token", "int8", ""},
    Scheme{"int4", "per_Token", "int4", ""},
    Scheme{"int4", "per_1x32", "int4", ""},
};

struct NamedActivation {
  std::string_view name;
  bool gated;
  std::string_view activation;
};

// AITER's names fix the parameters: those of gpt-oss and of Kimi K3.
constexpr std::array kActivations = {
    NamedActivation{"Silu", true, "swiglu"},
    NamedActivation{"Silu", false, "silu"},
    NamedActivation{"Gelu", true, "geglu"},
    NamedActivation{"Gelu", false, "gelu"},
    NamedActivation{"Swiglu", true, "clamped_swiglu:alpha=1.702,beta=1,limit=7"},
    NamedActivation{"Situv2", true, "situ:gate_cap=4,up_cap=25"},
};

// Without its prefix, such as "torch.".
std::string_view name_in(const CsvRow& row, std::string_view column) {
  const std::string_view text = row.required_text(column);
  const std::string_view name = text.substr(text.find('.') + 1);
  if (name.empty() || name.starts_with(' ')) fail("{}: {} has no name after its prefix", row.place(), column);
  return name;
}

std::optional<std::string> float_type(std::string_view type) {
  if (same_column(type, "bfloat16")) return "bf16";
  if (same_column(type, "float16")) return "fp16";
  if (same_column(type, "float32")) return "fp32";
  return std::nullopt;
}

std::string quantized_name(std::string_view type, std::string_view scaling, std::string_view Scheme::*name) {
  for (const Scheme& scheme : kSchemes) {
    if (same_column(scheme.type, type) && same_column(scheme.scaling, scaling) && !(scheme.*name).empty()) {
      return std::string(scheme.*name);
    }
  }
  return fmt::format("{} {}", type, scaling);
}

std::string activation_of(const CsvRow& row) {
  const std::string_view name = name_in(row, "act_type");
  const bool gated = row.flag("use_g1u1", true);
  for (const NamedActivation& known : kActivations) {
    if (same_column(known.name, name) && known.gated == gated) return std::string(known.activation);
  }
  return fmt::format("{} {}", gated ? "gated" : "ungated", name);
}

// Older files name no architecture, which then follows from the compute units.
std::string device_of(const CsvRow& row) {
  const int units = row.integer("cu_num");
  std::string_view architecture = row.text("gfx");
  if (architecture.empty() || architecture == "0") {
    architecture = units == 256 ? "gfx950" : "GPU";
    if (units == 80 || units == 304) architecture = "gfx942";
  }
  return fmt::format("AMD {} with {} CUs", architecture, units);
}

}  // namespace

bool wrote(const Csv& csv) {
  if (!csv.has("model_dim") && !csv.has("inter_dim")) return false;
  csv.require(kShapeColumns);
  return true;
}

LayerKey layer_of(const CsvRow& row) {
  const std::string_view scaling = name_in(row, "q_type");
  const std::string_view weights = name_in(row, "q_dtype_w");
  const std::string_view inputs = name_in(row, "q_dtype_a");
  const std::string_view outputs = name_in(row, "dtype");
  return {
      .experts = row.integer("expert"),
      .total_experts = row.integer("expert"),
      .top_k = row.integer("topk"),
      .hidden = row.integer("model_dim"),
      .inter = row.integer("inter_dim"),
      .format = float_type(weights).value_or(quantized_name(weights, scaling, &Scheme::format)),
      .input_format = float_type(inputs) ? "plain" : quantized_name(inputs, scaling, &Scheme::input_format),
      .io_type = float_type(outputs).value_or(std::string(outputs)),
      .activation = activation_of(row),
      .weight_on_input = row.flag("doweight_stage1", false)};
}

TableRow row_of(const CsvRow& row) {
  TableRow result{.key = {device_of(row), layer_of(row), row.integer("token")},
                  .first = {.kernel = std::string(row.text("kernelName1"))},
                  .second = {.kernel = std::string(row.text("kernelName2"))},
                  .time_us = row.required_number("us"),
                  .tflops = row.number("tflops")};
  if (row.flag("run_1stage", false)) result.second.kernel = result.first.kernel;
  // A 0 stands for what was not measured, and `us1` is then the whole layer's time.
  if (row.number("us2") > 0) {
    result.first.time_us = row.number("us1");
    result.second.time_us = row.number("us2");
  }
  if (result.tflops == 0) result.tflops.reset();
  return result;
}

std::vector<std::string> translated_columns() {
  std::vector<std::string> columns(kShapeColumns.begin(), kShapeColumns.end());
  columns.insert(columns.end(),
                 {"gfx", "cu_num", "us1", "kernelName1", "us2", "kernelName2", "us", "run_1stage"});
  return columns;
}

}  // namespace moekit::aiter
