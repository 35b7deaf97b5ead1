#include "bench/stages.h"

#include <algorithm>
#include <chrono>
#include <map>

#include "cuda/launch_times.h"
#include "layer/fail.h"
#include "layer/stage_marks.h"

namespace moekit::bench {
namespace {

constexpr int kMostReplays = 9;

class Listening {
 public:
  explicit Listening(const StageListener& listener) { stage_listener = &listener; }
  Listening(const Listening&) = delete;
  Listening& operator=(const Listening&) = delete;
  ~Listening() { stage_listener = nullptr; }
};

cuda::LaunchTimes time_each([[maybe_unused]] Device device, const Work& work, int replays) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::time_launches(device.index, work, replays);
#endif
  using Clock = std::chrono::steady_clock;
  cuda::LaunchTimes times;
  Clock::time_point start;
  const StageListener listener = [&](std::string_view stage) {
    times.microseconds.back().push_back(
        std::chrono::duration<double, std::micro>(Clock::now() - start).count());
    if (times.microseconds.size() == 1) times.names.emplace_back(stage);
    start = Clock::now();
  };
  const Listening listening(listener);
  for (int replay = 0; replay < replays; ++replay) {
    times.microseconds.emplace_back();
    start = Clock::now();
    work(nullptr);
  }
  return times;
}

}  // namespace

std::vector<Stage> time_stages(Device device, const Work& work, int calls, int timed_replays) {
  const auto [names, replays] = time_each(device, work, std::clamp(timed_replays / 10, 1, kMostReplays));
  const std::ptrdiff_t count = std::ssize(names) / calls;
  const bool alike =
      count * calls == std::ssize(names) && std::equal(names.begin() + count, names.end(), names.begin());
  if (count == 0 || !alike || replays.back().size() != names.size()) {
    fail<DeviceError>("the calls do not all mark the same stages");
  }

  std::vector<Stage> stages;
  std::map<std::string, int> seen;
  for (std::ptrdiff_t stage = 0; stage < count; ++stage) {
    std::vector<double> means;
    for (const std::vector<double>& replay : replays) {
      double& mean = means.emplace_back();
      for (int call = 0; call < calls; ++call) mean += replay[call * count + stage] / calls;
    }
    const std::string& name = names[stage];
    const bool repeated = std::count(names.begin(), names.begin() + count, name) > 1;
    stages.push_back(
        {repeated ? fmt::format("{} #{}", name, ++seen[name]) : name, summarize(means).median_us});
  }
  return stages;
}

}  // namespace moekit::bench
