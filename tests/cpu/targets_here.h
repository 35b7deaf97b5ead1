#pragma once

#include <vector>

#include "cpu/target.h"

namespace moekit::test {

// Those that this processor can run, fastest first.
inline std::vector<cpu::Target> targets_here() {
  std::vector<cpu::Target> targets = cpu::all_targets();
  std::erase_if(targets, [](cpu::Target target) { return cpu::why_unavailable(target).has_value(); });
  return targets;
}

}  // namespace moekit::test
