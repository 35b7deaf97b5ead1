#pragma once

#include <cstdint>
#include <span>

#include "moekit/format.h"
#include "moekit/weights.h"

// The reference's reading of quantised weights, from tables that follow the formats' definitions.
namespace moekit::reference {

// The finite magnitudes of each type, rising, so that an index is a code.
std::span<const double> e4m3_magnitudes();
std::span<const double> e2m1_magnitudes();

// The nearest magnitude, with the sign of `value`. A tie goes to the even code.
double nearest(std::span<const double> magnitudes, double value);

// What one row of a quantised projection stands for. Its tensors hold one expert.
void decode_row(Format format, const Projection& projection, std::int64_t row, std::span<double> values);

}  // namespace moekit::reference
