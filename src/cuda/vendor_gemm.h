#pragma once

#include <functional>

#include "moekit/tensor.h"

namespace moekit::cuda {

// product = left·rightᵀ. All are square, contiguous and of one type, except that FP8 gives a bf16 product.
struct VendorGemm {
  TensorView left;
  TensorView right;
  MutableTensorView product;
  MutableTensorView workspace;  // uint8
};

// Loads cuBLASLt, and returns a function that launches the GEMM on a stream. Throws Unsupported if the
// library is absent, or cannot run it.
std::function<void(void* stream)> prepare_vendor_gemm(int index, const VendorGemm& gemm);

}  // namespace moekit::cuda
