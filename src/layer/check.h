#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "moekit/batch.h"
#include "moekit/spec.h"
#include "moekit/weights.h"

// Argument checks. Each throws InvalidInput with the argument's name, the rule and the value.
namespace moekit {

void check_range(std::string_view name, std::int64_t value, std::int64_t lowest, std::int64_t highest);
// Also requires it to be finite.
void check_not_negative(std::string_view name, float value);

// Also requires a usable pointer and strides that are not negative.
void check_shape(std::string_view name, const TensorView& tensor, std::initializer_list<std::int64_t> shape);
void check_type(std::string_view name, const TensorView& tensor, DType type);
void check_float(std::string_view name, const TensorView& tensor);
void check_integer(std::string_view name, const TensorView& tensor);
void check_contiguous(std::string_view name, const TensorView& tensor);
// A matrix whose rows' elements are adjacent.
void check_rows(std::string_view name, const TensorView& tensor, std::int64_t rows, std::int64_t columns);

// The input and the output of a layer or a block.
void check_tokens(const TensorView& x, const TensorView& y, int hidden, DType type);
void check_weights(const LayerSpec& spec, const ExpertWeights& weights);
void check_batch(const LayerSpec& spec, const Batch& batch);

}  // namespace moekit
