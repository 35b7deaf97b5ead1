#pragma once

#include <vector>

#include "cpu/target.h"

namespace moekit::test {

// Those whose kernels this processor can run, fastest first.
inline std::vector<cpu::Target> targets_here(
    decltype(&cpu::why_unavailable) why_unavailable = cpu::why_unavailable) {
  std::vector<cpu::Target> targets = cpu::all_targets();
  std::erase_if(targets, [=](cpu::Target target) { return why_unavailable(target).has_value(); });
  return targets;
}

}  // namespace moekit::test
