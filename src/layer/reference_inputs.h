#pragma once

#include <span>
#include <vector>

#include "moekit/spec.h"
#include "moekit/weights.h"

// The reference's handling of a GEMM's input. Each transform holds one expert, and rows are `width` long.
namespace moekit::reference {

// After the transform's order and pre_scale.
std::vector<double> transformed(const LayerSpec& spec, const InputTransform& transform,
                                std::span<const double> rows, std::int64_t width);

// The values that transformed rows stand for once they are in the spec's input format.
std::vector<double> quantized(const LayerSpec& spec, const InputTransform& transform,
                              std::vector<double> rows, std::int64_t width);

// How far each of the `nominal` quantised values can move, if its transformed input may be anywhere between
// `one_end` and `other_end`.
std::vector<double> quantized_reach(const LayerSpec& spec, const InputTransform& transform,
                                    std::span<const double> nominal, std::span<const double> one_end,
                                    std::span<const double> other_end, std::int64_t width);

}  // namespace moekit::reference
