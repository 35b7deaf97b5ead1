#pragma once

#include "models/quantized/scheme.h"

namespace moekit::models {

// FP8 and FP4 weights, which all tools lay out alike. The types of the values and scales tell the format.
Matrix read_minifloats(StoredMatrix& stored, const Scheme& scheme);

}  // namespace moekit::models
