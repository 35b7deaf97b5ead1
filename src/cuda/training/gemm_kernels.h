#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "cuda/executor.h"

namespace moekit::cuda::training {

// The back ends, from the most general.
enum class Family : std::uint8_t { simt, sm80, sm90 };
inline constexpr std::array<std::string_view, 3> kFamilyNames = {"simt", "sm80", "sm90"};

// A tactic of a back end, prepared for plain weights of the layer's type.
struct GemmKernel {
  Family family;
  const GpuExecutor* executor;
  int tactic;
  // For the executor, these stand for any weights that it is given: they are transposed.
  const ExpertWeights* typical_weights;
  // As "sm90.wide".
  std::string name;
};

// The forward pass's kernels, which also take gradients back through the weights.
class GemmKernels {
 public:
  // A `tactic` as in PlanOptions leaves out the faster back ends, and is taken wherever it can run.
  GemmKernels(const LayerSpec& spec, Device device, std::int64_t max_tokens, std::string_view tactic);
  GemmKernels(const GemmKernels&) = delete;
  GemmKernels& operator=(const GemmKernels&) = delete;

  [[nodiscard]] const std::vector<GemmKernel>& all() const { return kernels_; }
  // The fastest one that can gather the rows of `tokens`, which is [tokens, hidden].
  [[nodiscard]] const GemmKernel& choose(const TensorView& tokens) const;

 private:
  std::string wanted_;
  ExpertWeights typical_weights_;
  std::vector<std::unique_ptr<Executor>> executors_;
  // The fastest back end comes first.
  std::vector<GemmKernel> kernels_;
};

}  // namespace moekit::cuda::training
