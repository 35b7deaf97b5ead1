#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "experts_arguments.h"
#include "plan_cache.h"

namespace moekit::python {

inline constexpr std::string_view kFusedExperts = "fused_experts";

// Cached plans, which own the names, are never destroyed.
inline thread_local std::optional<std::string_view> last_kernel;

// One checked call, between the question for its workspace and its run.
struct ExpertsCall {
  // Some may be temporary copies that only this call holds.
  ExpertsTensors tensors;
  CachedPlan* cached = nullptr;
  ExpertWeights weights;
  Batch batch;
  void* stream = nullptr;
  std::int64_t chunk_tokens;
  bool batch_invariant;
  Array y;

  // Checks the arguments, and allocates y.
  ExpertsCall(ExpertsTensors&& given, const ExpertsOptions& options);

  [[nodiscard]] const Plan& plan() const { return cached->plan; }

  // Takes its workspace from PyTorch's allocator, and as many threads as PyTorch has.
  void run() const;
  [[nodiscard]] nb::tuple choice() const;
  [[nodiscard]] nb::dict tactics() const;

 private:
  void describe(const ExpertsOptions& options);
  [[nodiscard]] std::optional<std::string> refusal(const TacticInfo& tactic) const;
};

}  // namespace moekit::python
