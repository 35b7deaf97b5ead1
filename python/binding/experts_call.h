#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "arguments.h"
#include "plan_cache.h"

namespace moekit::python {

inline constexpr std::string_view kFusedExperts = "fused_experts";

// Cached plans, which own the names, are never destroyed.
inline thread_local std::optional<std::string_view> last_kernel;

// One checked call, between the question for its workspace and its run.
struct ExpertsCall {
  CachedPlan* cached;
  ExpertWeights weights;
  Batch batch;
  void* stream;
  std::int64_t chunk_tokens;
  bool batch_invariant;
  Array y;
  // Some are temporary copies that only this call holds.
  std::array<nb::object, 11> owners;

  [[nodiscard]] const Plan& plan() const { return cached->plan; }

  // Takes its workspace from PyTorch's allocator.
  void run(int threads) const;
  [[nodiscard]] nb::tuple choice() const;
  [[nodiscard]] std::optional<std::string> refusal(const TacticInfo& tactic) const;
  [[nodiscard]] nb::dict tactics() const;
};

}  // namespace moekit::python
