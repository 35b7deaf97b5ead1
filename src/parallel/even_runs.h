#pragma once

#include <cstdint>

#include "layer/host_device.h"

namespace moekit::parallel {

// `count` things cut into `parts` runs. If they do not divide evenly, the first runs are one longer.
struct EvenRuns {
  std::int64_t count = 0;
  int parts = 1;

  [[nodiscard]] MOEKIT_HOST_DEVICE std::int64_t start(int part) const {
    const std::int64_t longer = count % parts;
    return part * (count / parts) + (part < longer ? part : longer);
  }

  [[nodiscard]] MOEKIT_HOST_DEVICE std::int64_t length(int part) const {
    return start(part + 1) - start(part);
  }

  // -1 for an index that is in none.
  [[nodiscard]] MOEKIT_HOST_DEVICE int part_of(std::int64_t index) const {
    if (index < 0 || index >= count) return -1;
    // GPUs divide 32-bit integers many times faster.
    const auto place = static_cast<int>(index);
    const int size = static_cast<int>(count) / parts;
    const int longer = static_cast<int>(count) % parts;
    return place < longer * (size + 1) ? place / (size + 1) : (place - longer) / size;
  }
};

}  // namespace moekit::parallel
