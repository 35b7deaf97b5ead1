#pragma once

#include <optional>

#include "cuda/training/setup.h"

namespace moekit::cuda::training {

struct BackwardKernels {
  const GemmKernel* gemm = nullptr;
  // Some of the layer's weights went through the workspace.
  bool expanded = false;
  // The most general kernel that summed outer products, for the weights or else for the adapters.
  std::optional<Family> outer{};
};

std::size_t backward_workspace_bytes(const Setup& setup, std::int64_t tokens);
// On the current GPU.
BackwardKernels run_backward(const Setup& setup, const BackwardCall& call, const Execution& execution);

}  // namespace moekit::cuda::training
