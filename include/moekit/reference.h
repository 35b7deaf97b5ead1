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
// parts that those tokens need are read. `batch.y` is not touched. Weights are in Packing::plain.
//
// Where inputs are quantised, the last bits of a sum can decide a code of the intermediate. `slack`, if
// given, gets for each token the norm by which such codes can move its row. It is 0 with plain inputs.
std::vector<double> expert_rows(const LayerSpec& spec, Device device, const ExpertWeights& weights,
                                const Batch& batch, std::span<const std::int64_t> tokens,
                                std::span<double> slack = {});

// Up to `count` distinct tokens in rising order, the first and the last among them.
std::vector<std::int64_t> sample_tokens(std::int64_t tokens, int count, std::uint64_t seed);

// The largest ‖y − expected‖ / ‖expected‖ over the listed rows of `y`, which is on `device`.
// It is infinite if a row holds a NaN, or is not zero where it should be. A row's `slack`, if given, is first
// taken off its ‖y − expected‖.
double worst_row_error(Device device, const TensorView& y, std::span<const std::int64_t> tokens,
                       std::span<const double> expected, std::span<const double> slack = {});

// The row error that a right kernel stays under. With quantised inputs and an `inter` of only a few
// hundred, that holds once the slack is taken off.
double error_limit(const LayerSpec& spec);

}  // namespace moekit::reference
