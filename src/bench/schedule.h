#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bench/random.h"
#include "bench/routing.h"
#include "bench/shape.h"

namespace moekit::bench {

struct Call {
  int routing = 0;
  // Which copy of the weights it reads.
  int copy = 0;
};

// The calls of one replay, and the work that the average one does.
struct Schedule {
  std::int64_t tokens = 0;
  std::vector<RandomRouting> routings{};
  // The last one, whose output is left to check, is the one that gives this shard the most slots.
  std::vector<Call> calls{};
  int copies = 1;
  // False for weights so small that the most copies allowed still fit in the cache.
  bool cold = true;
  double experts_touched = 0;
  double flops = 0;
  // The weights of the experts touched, x and y.
  double bytes = 0;
};

struct ScheduleOptions {
  std::int64_t tokens = 0;
  std::uint64_t seed = 0;
  RoutingPattern routing{};
  std::size_t cache_bytes = 0;
};

// Rotates enough copies of the weights that twice the cache is read before any weight is read again.
Schedule make_schedule(const Shape& shape, const ScheduleOptions& options);

}  // namespace moekit::bench
