#include "bench/timing.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>

#include "cuda/graph.h"

namespace moekit::bench {
namespace {

constexpr double kWarmUpShare = 0.1;
constexpr double kMaxReplays = 100'000;
// Slow work gets up to this many replays, as long as they fit in kMaxOverrun durations.
constexpr double kWantedReplays = 3;
constexpr double kMaxOverrun = 5;

double quantile(const std::vector<double>& sorted, double fraction) {
  const double position = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)],
                   position - static_cast<double>(below));
}

int replays_to_fill(double span_us, double replay_us) {
  return static_cast<int>(std::clamp(std::ceil(span_us / replay_us), 1.0, kMaxReplays));
}

}  // namespace

Replay record([[maybe_unused]] Device device, const Work& work, [[maybe_unused]] bool eager) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) {
    return [graph = std::make_shared<cuda::TimedGraph>(device.index, work, eager)](int count) {
      return graph->replay(count);
    };
  }
#endif
  return [work](int count) {
    std::vector<double> samples(count);
    for (double& sample : samples) {
      const auto start = std::chrono::steady_clock::now();
      work(nullptr);
      sample = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    }
    return samples;
  };
}

Timing summarize(std::vector<double> samples_us) {
  std::ranges::sort(samples_us);
  Timing timing{.median_us = quantile(samples_us, 0.5), .replays = static_cast<int>(samples_us.size())};
  if (timing.replays > 1) {
    timing.spread = (quantile(samples_us, 0.75) - quantile(samples_us, 0.25)) / timing.median_us;
  }
  return timing;
}

Timing time_replays(const Replay& replay, double first_us, double duration_ms) {
  const double duration_us = 1e3 * duration_ms;
  double replay_us = first_us;
  if (first_us < duration_us) {
    replay_us = summarize(replay(replays_to_fill(kWarmUpShare * duration_us, first_us))).median_us;
  }
  const double fewest = std::clamp(kMaxOverrun * duration_us / replay_us, 1.0, kWantedReplays);
  return summarize(replay(std::max(replays_to_fill(duration_us, replay_us), static_cast<int>(fewest))));
}

}  // namespace moekit::bench
