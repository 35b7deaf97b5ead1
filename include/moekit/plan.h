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
};

// One way to run a layer, named "<back end>.<kernel>".
struct TacticInfo {
  std::string name;
  // Why it cannot run this spec on this device, or nothing if it can.
  std::optional<std::string> refusal;
};

// Every tactic of this build for this kind of device.
std::vector<TacticInfo> list_tactics(const LayerSpec& spec, Device device);

// The routed experts of a layer, ready to run on one device. It holds no weights.
// It keeps a few counters on the device, so it runs on one stream at a time.
class Plan {
 public:
  // Throws Unsupported, with each back end's reason, if none can run the spec.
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

  // Allocates nothing and never waits for the device. Returns the name of the tactic that ran, which
  // lives as long as the plan. With quantised weights it also says what the products were computed in, as
  // "sm90.wide (mxfp4 as bf16)".
  std::string_view run(const ExpertWeights& weights, const Batch& batch, const Execution& execution) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moekit
