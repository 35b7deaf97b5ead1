#pragma once

#include "cuda/training/setup.h"

namespace moekit::cuda::training {

std::size_t forward_workspace_bytes(const Setup& setup, const Executor& executor, std::int64_t tokens);
Refusal forward_refusal(const Setup& setup, const ForwardCall& call);
// On the current GPU.
void run_forward(const Setup& setup, const ForwardCall& call, const Execution& execution);

}  // namespace moekit::cuda::training
