#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "moekit/plan.h"

namespace moekit::python {

struct CachedPlan {
  explicit CachedPlan(Plan made) : plan(std::move(made)) {}

  Plan plan;
  // Held while a GPU run is enqueued, so that two threads on one stream do not interleave their kernels.
  std::mutex enqueuing;
};

// The graph capture under way on the stream.
std::optional<std::uint64_t> capture_on(Device device, void* stream);

// The plan for this layer on this stream, for any number of tokens. Safe to call from any thread.
// Plans live until the process ends. They hold neither weights nor workspace.
CachedPlan& cached_plan(const LayerSpec& spec, Device device, void* stream, std::string_view tactic,
                        std::int64_t chunk_tokens, bool batch_invariant = false);

// That same plan, unless the stream is being captured. A plan's counters serve one run at a time, and graphs
// can be replayed at once, so each capture gets plans of its own. Servers capture thousands, and nothing
// tells us when one is gone, so these have only what the call needs.
CachedPlan& plan_to_run(CachedPlan& general, void* stream, const ExpertWeights& weights, const Batch& batch,
                        std::int64_t chunk_tokens);

}  // namespace moekit::python
