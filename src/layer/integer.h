#pragma once

#include "layer/host_device.h"

namespace moekit {

template <typename Int, typename Divisor>
MOEKIT_HOST_DEVICE constexpr Int ceil_div(Int value, Divisor divisor) {
  return (value + static_cast<Int>(divisor) - 1) / static_cast<Int>(divisor);
}

template <typename Int, typename Step>
MOEKIT_HOST_DEVICE constexpr Int round_up(Int value, Step step) {
  return ceil_div(value, step) * static_cast<Int>(step);
}

}  // namespace moekit
