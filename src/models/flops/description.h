#pragma once

#include <string>
#include <vector>

#include "models/flops/blocks.h"

namespace moekit::models {

// A text model as a list of blocks.
struct Description {
  std::string model_type;
  // The type of the model that holds the text model, if there is one.
  std::string outer_type;
  ModelBlock embedding;
  std::vector<Blocks> layers;
  // The final norm and the head.
  Blocks output;
  // Of all the multi-token prediction depths.
  Blocks mtp;
};

Description describe(const JsonField& root);

}  // namespace moekit::models
