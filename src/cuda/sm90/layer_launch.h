#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/executor.h"
#include "cuda/sm90/shapes.h"

namespace moekit::cuda::sm90 {

inline bool is_transposed(WeightLayout layout) {
  return layout == WeightLayout::columns || layout == WeightLayout::paired_columns;
}

// From this width on, GEMM 1 reads each token many times, and an expert's weights outgrow L2.
inline constexpr int kWideExpert = 2048;

struct LaunchSetting {
  Family family;
  int tactic;
  int multiprocessors;
  // As many as counters_needed, all zero.
  unsigned* counters;
  void* stream;
};

std::size_t counters_needed(int experts, std::int64_t most_slots);

// The first pass of the fused tactics.
BlockPass fused_first_pass(const LayerGemms& work);

// Launches all that lies between the sort and the combine.
void launch_layer(const LayerGemms& work, const LaunchSetting& setting);

}  // namespace moekit::cuda::sm90
