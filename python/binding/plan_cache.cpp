#include "plan_cache.h"

#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cuda/runtime.h"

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

std::optional<std::uint64_t> capture_on([[maybe_unused]] Device device, [[maybe_unused]] void* stream) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::capture_id(device.index, stream);
#endif
  return std::nullopt;
}

}  // namespace

CachedPlan& cached_plan(const LayerSpec& spec, Device device, void* stream, std::string_view tactic,
                        std::int64_t chunk_tokens, bool batch_invariant) {
  // Never destroyed: by the time that statics are, the CUDA runtime may be gone.
  static Cache& cache = *new Cache;
  const Queue queue{device.kind, device.index, stream, capture_on(device, stream)};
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

}  // namespace moekit::python
