#pragma once

#include "bench/comm.h"
#include "bench/run.h"
#include "bench/schedule.h"

namespace moekit::bench {

// The bytes that the busiest rank sends to, or gets from, the others in the average call: tokens out and
// terms back. The schedule's tokens are dealt to the ranks in runs.
double exchange_bytes(const Comm& comm, const Shape& shape, const Schedule& schedule);

// Each transfer takes the latency, plus its busiest rank's bytes at this bandwidth.
struct Link {
  // One direction of an H100's NVLink, as its maker states it.
  double gb_per_s = 450;
  double latency_us = 10;

  // Throws InvalidInput for a figure out of range.
  static Link of(const CommRequest& request);

  // Turns the row of a measured shard into an estimate for all the ranks. `row.exchange_bytes` is set.
  void add_exchange(const Comm& comm, Row& row) const;
};

}  // namespace moekit::bench
