#pragma once

#include <cstdint>

#include "moekit/tensor.h"

// Reads and writes one element of host memory whose type is known only at run time.
namespace moekit {

float load_float(const void* data, DType type, std::int64_t index);
// Rounds to nearest, ties to even.
void store_float(void* data, DType type, std::int64_t index, float value);
std::int64_t load_integer(const void* data, DType type, std::int64_t index);
void store_integer(void* data, DType type, std::int64_t index, std::int64_t value);

}  // namespace moekit
