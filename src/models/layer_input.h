#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/checkpoint.h"

namespace moekit::models {

// The tensor that holds x in an input file, and y in an output file.
inline constexpr std::string_view kHiddenStates = "hidden_states";

struct LayerInput {
  // All but `y`.
  BlockBatch batch{};
  // One line for each tensor that had to be converted to the weights' type.
  std::vector<std::string> conversions{};
  // Keeps the host memory behind `batch` alive.
  std::vector<std::shared_ptr<const void>> storage{};
};

// Reads `hidden_states`, and `router_input` or `input_ids` if the block needs it, from a safetensors file.
LayerInput read_layer_input(const std::string& path, const LoadedBlock& block, Device device = {});

}  // namespace moekit::models
