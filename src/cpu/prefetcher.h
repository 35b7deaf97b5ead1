#pragma once

#include <cstdint>

namespace moekit::cpu {

inline constexpr int kCacheLine = 64;

// Equally long runs of bytes, equally far apart.
struct Runs {
  std::uintptr_t start = 0;
  std::uintptr_t stride = 0;
  std::uintptr_t bytes = 0;
  std::int64_t count = 0;

  // An upper bound.
  [[nodiscard]] int lines() const {
    const bool aligned = (start | stride | bytes) % kCacheLine == 0;
    return static_cast<int>(count) * static_cast<int>(bytes / kCacheLine + (aligned ? 0 : 2));
  }
};

// Pulls blocks of weights into L2, a few lines at a time between a kernel's multiplies. The hardware would
// stop at each page, and would idle while a block that is in cache serves further tokens.
class Prefetcher {
 public:
  // Call when work starts on the block queued before, and so is over on the one before that.
  void queue(const Runs& block) {
    if (queued_.count > 0) {
      current_ = queued_;
      line_ = run_end_;
    }
    queued_ = block;
  }

  [[gnu::always_inline]] void advance(int lines) {
    for (; lines > 0; --lines) {
      if (line_ >= run_end_ && !start_run()) return;
      __builtin_prefetch(reinterpret_cast<const void*>(line_), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      line_ += kCacheLine;
    }
  }

 private:
  [[gnu::always_inline]] bool start_run() {
    if (current_.count == 0) {
      if (queued_.count == 0) return false;
      current_ = queued_;
      queued_.count = 0;
    }
    line_ = current_.start / kCacheLine * kCacheLine;
    run_end_ = current_.start + current_.bytes;
    current_.start += current_.stride;
    --current_.count;
    return true;
  }

  // Integers, since the first and last line of a run reach outside the tensor.
  std::uintptr_t line_ = 0;
  std::uintptr_t run_end_ = 0;
  Runs current_;
  Runs queued_;
};

}  // namespace moekit::cpu
