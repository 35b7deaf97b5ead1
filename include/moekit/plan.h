#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moekit/batch.h"
#include "moekit/device.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

namespace moekit {

inline constexpr std::int64_t kDefaultChunkTokens = 16384;
inline constexpr std::int64_t kMaxChunkTokens = 1 << 22;

struct PlanOptions {
  // The most tokens that one call may bring.
  std::int64_t max_tokens = kDefaultChunkTokens;
  // Longer calls run in chunks of at most this many. That bounds the workspace, but each chunk rereads
  // the weights.
  std::int64_t chunk_tokens = kDefaultChunkTokens;
  // A tactic ("sm90.wide") or a back end ("sm80") to keep to. Empty lets the plan choose.
  std::string tactic{};
  // Tuning tables, or folders of them, to merge with the shipped ones and those of MOEKIT_TABLES.
  std::vector<std::string> tables{};
  // False reads no table, and leaves every choice to the cost model.
  bool use_tables = true;
  // The ids that tokens choose among, on all ranks, which picks among rows that were tuned for shards.
  // 0 takes the rows of the smallest total that has this layer's ids.
  int total_experts = 0;
  // Keeps a token's output bits the same whatever else is in the batch, by keeping to tactics that round
  // alike. A call that none of those can run is refused.
  bool batch_invariant = false;
};

enum class TacticOrigin : std::uint8_t {
  tuned,       // a row of a tuning table
  cost_model,  // the back end's estimate
  forced,      // PlanOptions::tactic
};

std::string_view name_of(TacticOrigin origin);

// The tactic that a call would run, and how the plan came to it.
struct TacticChoice {
  // As `run` would return it.
  std::string kernel;
  TacticOrigin origin = TacticOrigin::cost_model;
  // The row that chose it, or why none did.
  std::string reason;
};

// One way to run a layer, named "<back end>.<kernel>".
struct TacticInfo {
  std::string name;
  // Why it cannot run this spec on this device, or nothing if it can.
  std::optional<std::string> refusal;
  // Whether PlanOptions::batch_invariant allows it.
  bool batch_invariant = false;
};

// Every tactic of this build for this kind of device.
std::vector<TacticInfo> list_tactics(const LayerSpec& spec, Device device);

// The routed experts of a layer, ready to run on one device. It holds no weights.
// It keeps a few counters on the device, so it runs on one stream at a time.
class Plan {
 public:
  // Throws Unsupported, with each back end's reason, if none can run the spec. Tuning tables are read here,
  // and only here.
  Plan(const LayerSpec& spec, Device device, const PlanOptions& options = {});
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;
  ~Plan();

  [[nodiscard]] const LayerSpec& spec() const;
  [[nodiscard]] Device device() const;

  // Enough for every tactic and every token count up to the maximum.
  [[nodiscard]] std::size_t workspace_bytes() const;
  // Enough for every tactic and every token count up to `tokens`.
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t tokens) const;

  // The name that `run` would return. Strides and alignment count, so it needs the tensors.
  [[nodiscard]] std::string_view tactic_for(const ExpertWeights& weights, const Batch& batch) const;
  // The same choice, with its origin. Neither reads the tensors' memory.
  [[nodiscard]] TacticChoice explain(const ExpertWeights& weights, const Batch& batch) const;

  // Allocates nothing and never waits for the device. Returns the name of the tactic that ran, which
  // lives as long as the plan. With quantised weights it also says what the products were computed in, as
  // "sm90.wide (mxfp4 as bf16)".
  std::string_view run(const ExpertWeights& weights, const Batch& batch, const Execution& execution) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moekit
