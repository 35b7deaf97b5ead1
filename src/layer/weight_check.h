#pragma once

#include <string_view>

#include "layer/projection.h"

// The parts of `check_weights`, for calls that take one projection.
namespace moekit {

// What errors call a projection's tensors: literals, so that a check that passes allocates nothing.
struct ProjectionNames {
  std::string_view weight;
  std::string_view bias;
  std::string_view scales;
  std::string_view zero_points;
  std::string_view global_scales;
};

inline constexpr ProjectionNames kGateNames{"the gate weight", "the gate bias", "the gate scales",
                                            "the gate zero points", "the gate global scales"};
inline constexpr ProjectionNames kUpNames{"the up weight", "the up bias", "the up scales",
                                          "the up zero points", "the up global scales"};
inline constexpr ProjectionNames kDownNames{"the down weight", "the down bias", "the down scales",
                                            "the down zero points", "the down global scales"};
inline constexpr ProjectionNames kLoneNames{"the quantised weight", "the bias", "the scales",
                                            "the zero points", "the global scales"};

// Checks all but the bias, and the length of packed weights, which depends on the device.
void check_matrices(const ProjectionNames& names, Format format, const Projection& projection,
                    const MatrixShape& shape);

}  // namespace moekit
