#pragma once

#include "cuda/counters.h"
#include "cuda/decode/strand/arguments.h"
#include "cuda/executor.h"

namespace moekit::cuda::decode::strand {

// Whether the kernel multiplies sums by GroupTerms, which it does only when it splits strands.
bool has_groups(const LayerSpec& spec);

// Why the kernel has no products for these formats, or nothing if it has.
Refusal format_refusal(const LayerSpec& spec);

// The host's side of the kernel, for one plan.
class Launcher {
 public:
  Launcher(const LayerSpec& spec, Device device);

  // Beyond what both decode kernels refuse.
  [[nodiscard]] Refusal refusal(const ExpertWeights& weights, std::int64_t tokens) const;
  void run(const LayerGemms& work, bool splits_strands, void* stream) const;

 private:
  // Sets the sizes, and where things lie in shared memory.
  void lay_out(int tokens, Arguments& arguments) const;

  LayerSpec spec_;
  int blocks_;
  Counters memory_;
};

}  // namespace moekit::cuda::decode::strand
