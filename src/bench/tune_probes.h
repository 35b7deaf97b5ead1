#pragma once

#include <cstdint>
#include <vector>

#include "bench/workload.h"

namespace moekit::bench {

// A few tokens whose output the reference computes once. A token's output does not depend on its neighbours,
// so copies of them check a batch of any length.
class Probes {
 public:
  // `weights` are in Packing::plain.
  Probes(const Shape& shape, Device device, const ExpertWeights& weights, int count, std::uint64_t seed);

  // Where the copies go in a batch: the first and the last row, and a sample of the others.
  [[nodiscard]] std::vector<std::int64_t> places(std::int64_t tokens) const;
  [[nodiscard]] RandomRouting planted_in(RandomRouting routing) const;
  void plant_inputs(const TensorView& x) const;
  // The worst copy's relative error.
  [[nodiscard]] double error_of(const TensorView& y) const;

 private:
  LayerSpec spec_;
  Device device_;
  std::uint64_t seed_;
  Schedule schedule_;
  RandomBatches batches_;
  std::vector<double> slack_;
  std::vector<double> expected_;
};

}  // namespace moekit::bench
