#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moekit/batch.h"
#include "moekit/device.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

// Plain scalar twins of the kernels, with fp64 sums. They share no arithmetic with any kernel.
namespace moekit::reference {

double activate(const Activation& activation, double gate, double up);

// The output rows of the listed tokens, one after the other. The tensors are on `device`, and only the
// parts that those tokens need are read. `batch.y` is not touched.
std::vector<double> expert_rows(const LayerSpec& spec, Device device, const ExpertWeights& weights,
                                const Batch& batch, std::span<const std::int64_t> tokens);

// Up to `count` distinct tokens in rising order, the first and the last among them.
std::vector<std::int64_t> sample_tokens(std::int64_t tokens, int count, std::uint64_t seed);

// The largest ‖y − expected‖ / ‖expected‖ over the listed rows of `y`, which is on `device`.
// It is infinite if a row holds a NaN, or is not zero where it should be.
double worst_row_error(Device device, const TensorView& y, std::span<const std::int64_t> tokens,
                       std::span<const double> expected);

// The row error that a right kernel stays under.
double error_limit(const LayerSpec& spec);

}  // namespace moekit::reference
