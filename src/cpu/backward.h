#pragma once

#include "layer/training_backend.h"

namespace moekit::cpu {

std::size_t backward_workspace_bytes(const LayerSpec& spec, std::int64_t tokens, int max_rank);

void run_backward(const LayerSpec& spec, const BackwardCall& call, int max_rank, const Execution& execution);

}  // namespace moekit::cpu
