#pragma once

#include <cstdint>
#include <mutex>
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

// The plan for this layer on this stream, for any number of tokens. Safe to call from any thread.
//
// A plan's counters serve one run at a time, and graphs captured on the same stream can be replayed at
// once, so each capture gets plans of its own. Nothing tells us when a graph is gone, so plans live until
// the process ends. They hold neither weights nor workspace.
CachedPlan& cached_plan(const LayerSpec& spec, Device device, void* stream, std::string_view tactic,
                        std::int64_t chunk_tokens, bool batch_invariant = false);

}  // namespace moekit::python
