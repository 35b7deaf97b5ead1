#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/plan.h"

namespace moekit {

// Why a tactic cannot run some tensors: a literal, so that choosing a tactic allocates nothing.
using Refusal = std::optional<std::string_view>;

// From a name as Plan::run returns it, without the remark that follows with quantised weights.
inline std::string_view tactic_in(std::string_view kernel) { return kernel.substr(0, kernel.find(' ')); }

// A back end's kernels, prepared for one spec on one device. A tactic is an index into Backend::tactics().
// The tensors have been checked against the spec.
class Executor {
 public:
  virtual ~Executor() = default;

  // Holds for every tactic, and does not fall as `tokens` rises.
  [[nodiscard]] virtual std::size_t workspace_bytes(std::int64_t tokens) const = 0;
  // Judges strides and alignment.
  [[nodiscard]] virtual Refusal refusal(int tactic, const ExpertWeights& weights,
                                        const Batch& batch) const = 0;
  // The tactic expected to be fastest: one that accepts the tensors, if any does. −1 if a later back end is.
  [[nodiscard]] virtual int preferred_tactic(const ExpertWeights& weights, const Batch& batch) const = 0;
  // For quantised weights, the type that the products are computed in: fp8_e4m3 on FP8 tensor cores, else
  // the type that the weights are expanded to. The kernel's name ends with it.
  [[nodiscard]] virtual DType product_type(int /*tactic*/, const ExpertWeights& /*weights*/) const {
    return DType::fp32;
  }
  // Runs one chunk of at least one token.
  virtual void run(int tactic, const ExpertWeights& weights, const Batch& batch,
                   const Execution& execution) const = 0;

  // PlanOptions::total_experts, from which a cost model can tell a shard's part of the tokens.
  void set_total_experts(int total) { total_experts_ = total; }
  // The ids that tokens choose among. If the plan was not told, they end with this shard's.
  [[nodiscard]] int routed_ids(const LayerSpec& spec) const {
    return std::max(total_experts_, spec->first_expert + spec->experts);
  }

 private:
  int total_experts_ = 0;
};

// A family of kernels. The plan, the tests and the harness all walk the same list of these.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  // Without the back end's name: "wide". A batch-invariant plan replaces one that it cannot use with the
  // next.
  [[nodiscard]] virtual std::vector<std::string> tactics() const = 0;
  // Why the tactic cannot run the spec on the device, or nothing if it can.
  [[nodiscard]] virtual std::optional<std::string> refusal(int tactic, const LayerSpec& spec,
                                                           Device device) const = 0;
  // Names the order in which the tactic sums and rounds, if a token's bits from it never depend on the rest
  // of the batch. All tactics of one name give the same bits, whatever their back end. Empty promises
  // nothing, and keeps the tactic out of batch-invariant plans. The text must outlive every plan.
  [[nodiscard]] virtual std::string_view invariant_arithmetic(int /*tactic*/) const { return {}; }
  // Called only if some tactic accepts the spec.
  [[nodiscard]] virtual std::unique_ptr<Executor> prepare(const LayerSpec& spec, Device device,
                                                          std::int64_t chunk_tokens) const = 0;
};

}  // namespace moekit
