#include "models/quantized/scheme.h"

#include <algorithm>
#include <array>

#include "layer/fail.h"
#include "models/quantized/methods.h"
#include "moekit/spec.h"

namespace moekit::models {
namespace {

// A value of `quant_method`.
struct Method {
  std::string_view name;
  methods::Reader* scheme_of;
};

constexpr std::array kMethods = {
    Method{"fp8", methods::fp8},           Method{"mxfp8", methods::fp8},
    Method{"mxfp4", methods::mxfp4},       Method{"compressed-tensors", methods::compressed_tensors},
    Method{"modelopt", methods::modelopt}, Method{"gptq", methods::gptq},
    Method{"awq", methods::awq},           Method{"quark", methods::quark}};

constexpr std::array kExclusionKeys = {"modules_to_not_convert", "ignored_layers", "ignore",
                                       "exclude_modules", "exclude"};

// ModelOpt's own file names no method, and some of its checkpoints say "modelopt_fp4" or the like.
std::string method_of(const JsonField& settings) {
  const std::string method = settings["quant_method"].text_or("");
  if (method.starts_with("modelopt") || (method.empty() && settings["quant_algo"].given())) return "modelopt";
  return method.empty() ? "an unnamed scheme" : method;
}

}  // namespace

Quantization::Quantization(JsonField settings, JsonField config)
    : settings_(std::move(settings)),
      config_(std::move(config)),
      method_(method_of(settings_)),
      name_(method_) {
  for (const std::string_view key : {"format", "quant_algo"}) {
    if (settings_[key].is_text()) name_ += fmt::format(" ({})", settings_[key].text());
  }
  for (const std::string_view key : kExclusionKeys) {
    if (!settings_[key].is_list()) continue;
    for (const JsonField& pattern : settings_[key].list()) exclusions_.push_back(patterns_->read(pattern));
  }
}

void Quantization::require_known_method() const {
  std::string known;
  for (const Method& method : kMethods) {
    if (method.name == method_) return;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", method.name);
  }
  refuse_scheme(settings_, name_, "the methods are " + known);
}

std::optional<Scheme> Quantization::scheme_of(const std::string& module) const {
  require_known_method();
  std::optional<Scheme> scheme =
      std::ranges::find(kMethods, method_, &Method::name)->scheme_of(settings_, config_, module, *patterns_);
  const auto matches = [&](const ModulePattern& pattern) { return pattern.matches(module); };
  if (scheme && std::ranges::any_of(exclusions_, matches)) scheme->listing = Scheme::Listing::excluded;
  return scheme;
}

bool goes_with(InputFormat input, Format weights) {
  return std::ranges::count(input_formats_for(weights), input) > 0;
}

void refuse_scheme(const JsonField& settings, std::string_view what, std::string_view instead) {
  fail<Unsupported>("{}: weights quantised with {} cannot be read; {}", settings.source(), what, instead);
}

ScaleGrid group_grid(const JsonField& group_size, int absent) {
  const int size = group_size.integer_or(absent, -1, kMaxWidth);
  return {1, size > 0 ? size : ScaleGrid::kWhole};
}

ScaleGrid block_grid(const JsonField& block_size) {
  const std::vector<JsonField> sizes = block_size.list();
  if (sizes.size() != 2) block_size.must_be("two sizes");
  return {sizes[0].integer(1, kMaxWidth), sizes[1].integer(1, kMaxWidth)};
}

InputScheme fp8_inputs_by_group(int group, bool power_of_two) {
  if (group == 128) return {power_of_two ? InputFormat::fp8_block_e8m0 : InputFormat::fp8_block};
  if (group == 32 && power_of_two) return {InputFormat::mxfp8};
  return {.unknown = fmt::format("FP8 in groups of {}", group)};
}

}  // namespace moekit::models
