#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "moekit/batch.h"
#include "moekit/device.h"
#include "moekit/plan.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

namespace moekit {

inline constexpr int kMaxAdapterRank = 512;

// LoRA: each expert's matrix W acts as W + scale·B·A, which is never built. Either projection may go without,
// and their ranks may differ. The views have the type of x, and any strides.
struct Adapters {
  TensorView gate_up_a{};  // [experts, rank, hidden], shared by gate and up
  TensorView gate_b{};     // [experts, inter, rank]; not given if the activation has no gate
  TensorView up_b{};       // [experts, inter, rank]
  float gate_up_scale = 1;
  TensorView down_a{};  // [experts, rank, inter]
  TensorView down_b{};  // [experts, hidden, rank]
  float down_scale = 1;

  [[nodiscard]] bool given() const { return gate_up_a.given() || down_a.given(); }
};

struct ProjectionGradients {
  MutableTensorView weight{};  // not for quantised weights, which are frozen
  MutableTensorView bias{};
};

struct AdapterGradients {
  MutableTensorView gate_up_a{};
  MutableTensorView gate_b{};
  MutableTensorView up_b{};
  MutableTensorView down_a{};
  MutableTensorView down_b{};
};

// Where a backward pass writes. Each view has the shape and the type of its tensor, and is overwritten whole:
// an expert without tokens, and a slot that is not held here, get zeros. A view that is not given costs
// nothing. The elements of a row of `x` or `topk_weights` are adjacent; the others may have any strides. The
// addend's gradient is that of y.
struct Gradients {
  MutableTensorView x{};
  MutableTensorView topk_weights{};
  ProjectionGradients gate{};
  ProjectionGradients up{};
  ProjectionGradients down{};
  AdapterGradients adapters{};
};

// What a backward pass reads besides the weights. No gradient may overlap any of it.
struct BackwardBatch {
  // As the forward pass had them.
  TensorView x{};
  TensorView topk_ids{};
  TensorView topk_weights{};
  // [tokens, hidden], of the type of x, with adjacent elements in a row.
  TensorView y_gradient{};
  // As the forward pass left it. It is only read, so it serves any number of backward passes.
  const void* saved = nullptr;

  [[nodiscard]] std::int64_t tokens() const { return x.shape[0]; }
};

// The bytes that a forward pass saves for each token: GEMM 1's output for each of its slots, in the type of
// x, with the gate's and the up projection's part each padded to 16 bytes.
std::size_t saved_bytes_per_token(const LayerSpec& spec);

struct TrainingOptions {
  // The most tokens that one call may bring, up to kMaxChunkTokens. A call is never cut into chunks.
  std::int64_t max_tokens = kDefaultChunkTokens;
  // The largest rank of the adapters, or 0 if there will be none.
  int max_rank = 0;
  // As in PlanOptions, for the forward pass.
  std::string tactic{};
  bool batch_invariant = false;
};

// The routed experts of a layer with their backward pass, and with adapters. Like a Plan, it holds no weights
// and runs on one stream at a time, and a call allocates nothing and never waits for the device.
class TrainingPlan {
 public:
  // Throws Unsupported, with the reason, if the device cannot train the spec.
  TrainingPlan(const LayerSpec& spec, Device device, const TrainingOptions& options = {});
  TrainingPlan(TrainingPlan&&) noexcept;
  TrainingPlan& operator=(TrainingPlan&&) noexcept;
  ~TrainingPlan();

  [[nodiscard]] const LayerSpec& spec() const;
  [[nodiscard]] Device device() const;

  // Enough for every token count up to `tokens`. Nothing in a workspace outlives its call.
  [[nodiscard]] std::size_t forward_workspace_bytes(std::int64_t tokens) const;
  [[nodiscard]] std::size_t backward_workspace_bytes(std::int64_t tokens) const;

  // Without adapters, y gets the bits that Plan::run gives it. `saved` is tokens·saved_bytes_per_token bytes
  // on the device, aligned to 16, in a layout of the device's own; or null to save nothing, as when adapters
  // are served. Returns the kernel's name, as Plan::run does.
  std::string_view forward(const ExpertWeights& weights, const Adapters& adapters, const Batch& batch,
                           void* saved, const Execution& execution) const;

  // Gives the same bits on every run. Returns the name of the kernels that ran.
  std::string_view backward(const ExpertWeights& weights, const Adapters& adapters,
                            const BackwardBatch& batch, const Gradients& gradients,
                            const Execution& execution) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moekit
