#include "plan_cache.h"

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cuda/runtime.h"
#include "layer/backend.h"

namespace moekit::python {
namespace {

// A device's kind and index, a stream, and the capture under way on it.
using Queue = std::tuple<Device::Kind, int, void*, std::optional<std::uint64_t>>;

struct Entry {
  LayerSpec spec;
  PlanOptions options;
  std::unique_ptr<CachedPlan> plan;
};

struct Cache {
  std::mutex mutex;
  // A model has few distinct layers, so a list for each queue is enough.
  std::map<Queue, std::vector<Entry>> entries;
};

CachedPlan& plan_on(const Queue& queue, const LayerSpec& spec, Device device, std::string_view tactic,
                    std::int64_t chunk_tokens, bool batch_invariant) {
  // Never destroyed: by the time that statics are, the CUDA runtime may be gone.
  static Cache& cache = *new Cache;
  const std::scoped_lock lock(cache.mutex);
  std::vector<Entry>& entries = cache.entries[queue];
  for (const Entry& entry : entries) {
    const PlanOptions& made = entry.options;
    if (entry.spec == spec && made.tactic == tactic && made.chunk_tokens == chunk_tokens &&
        made.batch_invariant == batch_invariant) {
      return *entry.plan;
    }
  }
  const PlanOptions options{.max_tokens = std::numeric_limits<std::int32_t>::max(),
                            .chunk_tokens = chunk_tokens,
                            .tactic = std::string(tactic),
                            .batch_invariant = batch_invariant};
  entries.push_back({spec, options, std::make_unique<CachedPlan>(Plan(spec, device, options))});
  return *entries.back().plan;
}

}  // namespace

std::optional<std::uint64_t> capture_on([[maybe_unused]] Device device, [[maybe_unused]] void* stream) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::capture_id(device.index, stream);
#endif
  return std::nullopt;
}

CachedPlan& cached_plan(const LayerSpec& spec, Device device, void* stream, std::string_view tactic,
                        std::int64_t chunk_tokens, bool batch_invariant) {
  return plan_on({device.kind, device.index, stream, std::nullopt}, spec, device, tactic, chunk_tokens,
                 batch_invariant);
}

CachedPlan& plan_to_run(CachedPlan& general, void* stream, const ExpertWeights& weights, const Batch& batch,
                        std::int64_t chunk_tokens) {
  const Device device = general.plan.device();
  const std::optional<std::uint64_t> capture = capture_on(device, stream);
  if (!capture) return general;
  return plan_on({device.kind, device.index, stream, capture}, general.plan.spec(), device,
                 tactic_in(general.plan.tactic_for(weights, batch)),
                 std::clamp<std::int64_t>(batch.tokens(), 1, chunk_tokens), false);
}

}  // namespace moekit::python
