#include "bench/schedule.h"

#include <algorithm>
#include <cmath>

#include "layer/integer.h"

namespace moekit::bench {
namespace {

constexpr double kCacheMargin = 2;
// Each copy is one more call in the CUDA graph.
constexpr double kMaxCopies = 4096;

// The fewer the tokens, the more the work varies with the draw.
int routing_count(std::int64_t tokens) {
  if (tokens < 64) return 16;
  return tokens <= 512 ? 4 : 1;
}

// What a routing asks of one shard.
struct Load {
  double slots = 0;
  double experts = 0;
};

Load load_of(const RandomRouting& routing, int experts) {
  std::vector<bool> touched(experts);
  Load load;
  for (const std::int32_t id : routing.ids) {
    if (id >= experts) continue;
    load.slots += 1;
    load.experts += touched[id] ? 0 : 1;
    touched[id] = true;
  }
  return load;
}

// Of `calls` calls that take the routings in turn.
Load mean_load(const std::vector<Load>& loads, int calls) {
  Load total;
  for (int call = 0; call < calls; ++call) {
    total.slots += loads[call % loads.size()].slots;
    total.experts += loads[call % loads.size()].experts;
  }
  return {.slots = total.slots / calls, .experts = total.experts / calls};
}

}  // namespace

Schedule make_schedule(const Shape& shape, const ScheduleOptions& options) {
  const LayerSpec& spec = shape.spec;
  const int routings = routing_count(options.tokens);
  Schedule schedule{.tokens = options.tokens};
  std::vector<Load> loads;
  for (int index = 0; index < routings; ++index) {
    schedule.routings.push_back(options.routing.draw(shape, {.tokens = options.tokens,
                                                             .seed = derive_seed(options.seed, index),
                                                             .index = index,
                                                             .count = routings}));
    loads.push_back(load_of(schedule.routings.back(), spec->experts));
  }

  const auto expert_bytes = static_cast<double>(shape.expert_bytes());
  if (const double bytes_read = mean_load(loads, routings).experts * expert_bytes; bytes_read > 0) {
    const double wanted = std::ceil(kCacheMargin * static_cast<double>(options.cache_bytes) / bytes_read);
    schedule.copies = static_cast<int>(std::clamp(wanted, 1.0, kMaxCopies));
    schedule.cold = wanted <= kMaxCopies;
  }

  const int calls = round_up(routings, schedule.copies);
  for (int call = 0; call < calls; ++call)
    schedule.calls.push_back({call % routings, call % schedule.copies});
  const auto busiest = std::max_element(loads.begin(), loads.end(), [](const Load& left, const Load& right) {
    return left.slots < right.slots;
  });
  std::rotate(schedule.calls.begin(), schedule.calls.begin() + (busiest - loads.begin()) + 1,
              schedule.calls.end());

  const Load mean = mean_load(loads, calls);
  const double row_bytes = static_cast<double>(spec->hidden) * size_of(spec.io_type());
  schedule.experts_touched = mean.experts;
  schedule.flops = 2 * mean.slots * spec->hidden * static_cast<double>(shape.first_rows() + spec->inter);
  schedule.bytes = mean.experts * expert_bytes + 2 * static_cast<double>(options.tokens) * row_bytes;
  return schedule;
}

}  // namespace moekit::bench
