#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "bench/request.h"

namespace moekit::bench {

// What a benchmark is about to do.
struct Step {
  // As "drawing the weights".
  std::string action{};
  // How many of the next rows are lost if it goes wrong.
  std::size_t rows = 0;
  // The seconds after which it has hung, or 0 for no limit.
  double limit_s = 0;
};

// The outline comes first, then the ceilings, then each row in order, with steps between them.
struct Listener {
  // Has every row, with only what was asked for filled in.
  std::function<void(const Run&)> on_outline;
  std::function<void(const Ceilings&)> on_ceilings;
  std::function<void(const Row&)> on_row;
  std::function<void(const Step&)> on_step;
};

// What an earlier attempt at the same request has settled.
struct Settled {
  bool ceilings = false;
  std::size_t rows = 0;
};

// Times each variant at each token count with each tactic, drawing a variant's weights once. Throws before
// the outline if the request is invalid, and after it if the device or the inputs can no longer be trusted.
void run_benchmark(const Request& request, const Listener& listener, const Settled& settled = {});

}  // namespace moekit::bench
