#pragma once

#include "cuda/counters.h"
#include "cuda/decode/split/arguments.h"
#include "cuda/executor.h"

namespace moekit::cuda::decode::split {

// The host's side of the kernel, for one plan.
class Launcher {
 public:
  Launcher(const LayerSpec& spec, Device device);

  // The most rows in a tile for which the inputs of any share fit in shared memory. 0 if there are too many.
  [[nodiscard]] int tile_rows(std::int64_t tokens) const;
  // Beyond what both decode kernels refuse.
  [[nodiscard]] Refusal refusal(std::int64_t tokens) const;
  void run(const LayerGemms& work, void* stream) const;

 private:
  LayerSpec spec_;
  int blocks_;
  Counters counters_;
};

}  // namespace moekit::cuda::decode::split
