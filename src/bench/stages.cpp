#include "bench/stages.h"

#include <algorithm>
#include <array>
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

double first_gemm_share(const std::vector<Stage>& stages) {
  constexpr std::array<std::string_view, 5> kPreparing = {"sort", "count", "place", "pass", "block_pass"};
  double first_us = 0;
  double total_us = 0;
  // Counted within each chunk, which its combine ends.
  int gemms = 0;
  bool apart = false;
  for (const auto& [numbered_name, time_us] : stages) {
    const std::string_view name = std::string_view(numbered_name).substr(0, numbered_name.find(" #"));
    total_us += time_us;
    if (gemms == 0) first_us += time_us;
    if (name == "combine") {
      gemms = 0;
    } else if (std::ranges::find(kPreparing, name) == kPreparing.end()) {
      apart = ++gemms > 1;
    }
  }
  return apart ? first_us / total_us : 1;
}

}  // namespace moekit::bench
