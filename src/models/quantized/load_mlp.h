#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/quantized/stored_mlp.h"
#include "moekit/checkpoint.h"

namespace moekit::models {

struct LoadedMlp {
  // With the formats that it was loaded in.
  LayerFields fields;
  ExpertWeights weights;
  std::vector<std::string> notes{};
};

enum class MlpRole : std::uint8_t { routed, shared };

// Loads an MLP that is stored quantised, or that `options` ask to have in another format. `fields` give its
// sizes and io type.
LoadedMlp load_mlp(const MatrixReader& reader, const StoredMlp& mlp, MlpRole role, const LayerFields& fields,
                   const LoadOptions& options, TensorLoader& loader);

}  // namespace moekit::models
