#include "cpu/task_queue.h"

#include <omp.h>

#include <algorithm>

#include "layer/integer.h"

namespace moekit::cpu {

// On [in, out] weights a narrow task restarts at every row, so tasks stay as wide as they can.
TaskQueue::TaskQueue(std::int64_t groups, std::int64_t outputs, Layout layout, int max_width, int threads)
    : outputs_(outputs),
      strip_(layout == Layout::outputs_adjacent ? kSumsPadding : kSumsPadding / 2),
      strips_per_group_(ceil_div(outputs, strip_)),
      share_count_(std::min(threads, kMaxShares)),
      max_strips_(max_width / strip_),
      divisor_(ceil_div(threads, kMaxShares) * (layout == Layout::outputs_adjacent ? 1 : 2)) {
  const std::int64_t strips = groups * strips_per_group_;
  for (int share = 0; share < share_count_; ++share) {
    shares_[share].next.store(strips * share / share_count_, std::memory_order_relaxed);
    shares_[share].end = strips * (share + 1) / share_count_;
  }
}

int TaskQueue::own_share() const { return omp_get_thread_num() % share_count_; }

std::optional<Task> TaskQueue::take(Share& share) const {
  std::int64_t first = share.next.load(std::memory_order_relaxed);
  while (first < share.end) {
    const std::int64_t in_group = strips_per_group_ - first % strips_per_group_;
    const std::int64_t strips =
        std::min(ceil_div(share.end - first, divisor_), ceil_div(in_group, ceil_div(in_group, max_strips_)));
    if (share.next.compare_exchange_weak(first, first + strips, std::memory_order_relaxed)) {
      const std::int64_t output = first % strips_per_group_ * strip_;
      return Task{first / strips_per_group_, output,
                  static_cast<int>(std::min(strips * strip_, outputs_ - output))};
    }
  }
  return std::nullopt;
}

}  // namespace moekit::cpu
