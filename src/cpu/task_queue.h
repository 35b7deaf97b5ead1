#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "cpu/tasks.h"

namespace moekit::cpu {

// Hands `groups` groups of tokens by `outputs` to the threads of a parallel region. Each thread starts on a
// share of its own, so that one task's weights follow the last one's in memory and can be prefetched by it.
// Tasks narrow as a share runs out, and a thread with nothing left takes from the others' shares.
// No sum depends on the cut.
class TaskQueue {
 public:
  TaskQueue(std::int64_t groups, std::int64_t outputs, Layout layout, int max_width, int threads);

  // Returns when every task has been taken, which may be before other threads have finished theirs.
  template <typename Run>
  void drain(const Run& run) {
    const int own = own_share();
    for (int step = 0; step < share_count_; ++step) {
      Share& share = shares_[(own + step) % share_count_];
      while (const std::optional<Task> task = take(share)) run(*task);
    }
  }

 private:
  // More threads than this work on a share together.
  static constexpr int kMaxShares = 64;

  // Counts strips. Processors fetch cache lines in pairs.
  struct alignas(2 * kCacheLine) Share {
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  [[nodiscard]] int own_share() const;
  std::optional<Task> take(Share& share) const;

  std::array<Share, kMaxShares> shares_;
  std::int64_t outputs_;
  // The outputs of a strip, which is never cut: a multiple of every kernel's rows.
  int strip_;
  std::int64_t strips_per_group_;
  int share_count_;
  int max_strips_;
  // A task is this part of what is left of its share.
  int divisor_;
};

}  // namespace moekit::cpu
