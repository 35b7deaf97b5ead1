#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <string>
#include <thread>

namespace moekit::parallel {

// Ends the process, with a message and exit code 1, if work that cannot be interrupted takes too long.
// Whoever does such work, the host or a GPU, sets a flag to kBegun before it and to kIdle after it.
class Watchdog {
 public:
  static constexpr int kIdle = 0;
  static constexpr int kBegun = 1;

  // The flags must outlive it.
  Watchdog(std::span<int> flags, double timeout_s, std::string message);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  static void set(int& flag, int value);

 private:
  void watch(std::span<int> flags, double timeout_s, const std::string& message);

  std::mutex mutex_;
  std::condition_variable stopping_;
  bool stop_ = false;
  std::thread thread_;
};

}  // namespace moekit::parallel
