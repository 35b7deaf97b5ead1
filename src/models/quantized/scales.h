#pragma once

#include "models/quantized/stored_matrix.h"
#include "moekit/weights.h"

// Reads scales as tables. All of these refuse a NaN or an infinity, naming the tensor.
namespace moekit::models {

// E8M0 is also stored as plain bytes.
bool is_e8m0(const StoredTensor& tensor);

// One for each block of `grid`, in the stored type: a float type, fp8_e4m3 or e8m0.
TensorView read_scales(StoredMatrix& stored, const StoredTensor& tensor, const ScaleGrid& grid);
// A table of the same values in fp32, which is exact.
TensorView to_fp32(StoredMatrix& stored, const TensorView& scales);
// Throws unless all the values of `table`, which was read from `tensor`, are finite.
void require_finite(const StoredTensor& tensor, const TensorView& table);

// A matrix's single scale, as a factor: from a tensor of `factors`, or from compressed-tensors' `divisor`.
float read_factor(StoredMatrix& stored, StoredMatrix::Names factors, std::string_view divisor);
// As fp32 [1].
TensorView single_scale(StoredMatrix& stored, float scale);

}  // namespace moekit::models
