#include "parallel/watchdog.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace moekit::parallel {
namespace {

// What the watchdog turns kBegun into, so that it can tell the same work from the next.
constexpr int kSeen = 2;
constexpr double kLongestTickS = 0.25;

}  // namespace

Watchdog::Watchdog(std::span<int> flags, double timeout_s, std::string message)
    : thread_([=, this, message = std::move(message)] { watch(flags, timeout_s, message); }) {}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stop_ = true;
  }
  stopping_.notify_one();
  thread_.join();
}

void Watchdog::set(int& flag, int value) { std::atomic_ref(flag).store(value); }

void Watchdog::watch(std::span<int> flags, double timeout_s, const std::string& message) {
  const std::chrono::duration<double> tick(std::min(timeout_s / 8, kLongestTickS));
  // Counted in ticks, so that time spent suspended is no stall.
  std::vector<double> waited_s(flags.size());
  std::unique_lock lock(mutex_);
  while (!stopping_.wait_for(lock, tick, [&] { return stop_; })) {
    for (std::size_t index = 0; index < flags.size(); ++index) {
      int found = kBegun;
      std::atomic_ref(flags[index]).compare_exchange_strong(found, kSeen);
      waited_s[index] = found == kSeen ? waited_s[index] + tick.count() : 0;
    }
    if (std::ranges::max(waited_s) < timeout_s) continue;
    std::fprintf(stderr, "moekit: %s\n", message.c_str());
    // Exit handlers would wait for the very work that has stalled.
    std::_Exit(1);
  }
}

}  // namespace moekit::parallel
