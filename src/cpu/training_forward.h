#pragma once

#include "layer/training_backend.h"

// The forward pass that saves GEMM 1's output, or that has adapters.
namespace moekit::cpu {

// Beyond what the executor needs.
std::size_t training_forward_workspace_bytes(const LayerSpec& spec, std::int64_t tokens, int max_rank);

void run_training_forward(const LayerSpec& spec, const ForwardCall& call, int max_rank,
                          const Execution& execution);

}  // namespace moekit::cpu
