#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/shape.h"
#include "plan/table.h"

// What a tuner is asked to tune.
namespace moekit::bench {

struct TuneJob {
  Shape shape;
  // In rising order.
  std::vector<int> buckets;
  // The rows of the input that ask for it, as "FILE:7".
  std::vector<std::string> places{};
};

struct UntunableRow {
  std::string place;
  std::string reason;
};

struct TuneJobs {
  std::vector<TuneJob> jobs;
  std::vector<UntunableRow> untunable;
};

// One job for each kind of MoE layer that the model has. `tokens` round up to buckets; none stands for all.
TuneJobs jobs_for(const ShapeRequest& request, const std::vector<std::int64_t>& tokens);

// One job for each layer in a CSV of shapes. The formats and the activation of `overrides`, and `tokens` if
// there are any, replace the file's.
TuneJobs jobs_in(const std::string& path, const ShapeRequest& overrides,
                 const std::vector<std::int64_t>& tokens);

}  // namespace moekit::bench
