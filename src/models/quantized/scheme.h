#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/json.h"
#include "models/quantized/module_pattern.h"
#include "moekit/format.h"
#include "moekit/weights.h"

namespace moekit::models {

class StoredMatrix;
struct Scheme;

// One expert's matrix, as a Projection of one expert in Packing::plain. It lasts as long as its StoredMatrix.
struct Matrix {
  Format format{};
  Projection projection{};
};

// Reads one way of laying out a matrix on disk.
using ReadMatrix = Matrix (*)(StoredMatrix& stored, const Scheme& scheme);

// What a config asks to have the activations quantised to.
struct InputScheme {
  InputFormat format = InputFormat::plain;
  // What it asks for in words, if there is no such InputFormat.
  std::string unknown{};
};

// What a config says about one module.
struct Scheme {
  ReadMatrix read = nullptr;
  // FP8 and FP4 tensors tell their own format, which then wins.
  Format format{};
  // For int8 and int4, and for FP8 in blocks or groups.
  ScaleGrid grid{};
  bool zero_points = false;
  InputScheme input{};
  // Tools spell their lists of modules in many ways, so a module's tensors have the last word.
  enum class Listing : std::uint8_t { included, unmentioned, excluded };
  Listing listing = Listing::included;
};

// How a checkpoint is quantised, according to its config.json or hf_quant_config.json.
class Quantization {
 public:
  // `config` is the text model's.
  Quantization(JsonField settings, JsonField config);

  // As "gptq" or "modelopt (NVFP4)".
  [[nodiscard]] const std::string& name() const { return name_; }
  // Throws Unsupported unless the method is known.
  void require_known_method() const;
  // `module` is as "model.layers.3.mlp.experts.0.up_proj". Gives nothing if the config has no scheme for it.
  // Throws Unsupported, naming the scheme, if that cannot be read.
  [[nodiscard]] std::optional<Scheme> scheme_of(const std::string& module) const;

 private:
  JsonField settings_;
  JsonField config_;
  std::string method_;
  std::string name_;
  std::shared_ptr<CompiledPatterns> patterns_ = std::make_shared<CompiledPatterns>();
  std::vector<ModulePattern> exclusions_;
};

bool goes_with(InputFormat input, Format weights);

// Throws Unsupported: "<source>: <what> cannot be read; <instead>".
[[noreturn]] void refuse_scheme(const JsonField& settings, std::string_view what, std::string_view instead);

// A scale for each `group_size` inputs, where -1 and 0 stand for all of them.
ScaleGrid group_grid(const JsonField& group_size, int absent);
// From [rows, columns].
ScaleGrid block_grid(const JsonField& block_size);
// Dynamic FP8, with a scale for each `group` values.
InputScheme fp8_inputs_by_group(int group, bool power_of_two);

}  // namespace moekit::models
