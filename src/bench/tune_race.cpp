#include "bench/tune_race.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moekit::bench {
namespace {

constexpr int kFewestRounds = 3;
constexpr int kWantedRounds = 6;
constexpr double kMostReplaysInTurn = 10'000;

// Who goes on after a round: those within `ratio` of the leader, and no more than `count`.
struct Cut {
  double ratio;
  int count;
};

// One turn of a long replay can be 15% off under a power limit.
constexpr Cut kFirstCut = {1.25, 4};
constexpr Cut kLaterCut = {1.06, 3};

}  // namespace

std::vector<RunnerTime> race(std::span<const Runner> runners, double duration_ms) {
  const double duration_us = 1e3 * duration_ms;
  std::vector<RunnerTime> times(runners.size());
  std::vector<std::vector<double>> samples(runners.size());
  std::vector<std::size_t> running(runners.size());
  std::iota(running.begin(), running.end(), 0);
  const auto median = [&](std::size_t index) { return times[index].timing.median_us; };

  for (int round = 0; round < kWantedRounds && !running.empty(); ++round) {
    for (const std::size_t index : running) {
      const double replay_us = round == 0 ? runners[index].estimate_us : median(index);
      const double count = std::clamp(duration_us / kWantedRounds / replay_us, 1.0, kMostReplaysInTurn);
      const std::vector<double> turn = runners[index].replay(static_cast<int>(count));
      samples[index].insert(samples[index].end(), turn.begin(), turn.end());
      times[index].timing = summarize(samples[index]);
    }
    std::vector<std::size_t> ranking = running;
    std::ranges::sort(ranking, {}, median);
    const Cut cut = round == 0 ? kFirstCut : kLaterCut;
    std::erase_if(running, [&](std::size_t index) {
      const auto rank = std::ranges::find(ranking, index) - ranking.begin();
      return !runners[index].stays &&
             (rank >= cut.count || median(index) > cut.ratio * median(ranking.front()));
    });
    std::ranges::reverse(running);

    const std::vector<double>& leader = samples[ranking.front()];
    const bool long_enough = std::accumulate(leader.begin(), leader.end(), 0.0) >= duration_us;
    if (long_enough && round + 1 >= (running.size() > 1 ? kFewestRounds : 2)) break;
  }
  for (const std::size_t index : running) times[index].finished = true;
  return times;
}

}  // namespace moekit::bench
