#include "cuda/sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "cuda/api.h"
#include "layer/fail.h"

namespace moekit::cuda::sm90 {
namespace {

// Found at run time, so that the library loads on machines with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "looking up cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap weight_map(const Gemm& gemm, int half, int half_rows) {
  static const PFN_cuTensorMapEncodeTiled_v12000 encode = find_encoder();
  const Matrices& matrices = gemm.matrices_of_half(half);
  const bool transposed = gemm.layout != WeightLayout::rows;
  const auto rows = static_cast<cuuint64_t>(gemm.loaded_rows());
  const auto depth = static_cast<cuuint64_t>(gemm.depth);
  const cuuint64_t element_bytes = size_of(matrices.weight_type);
  const auto line_elements = static_cast<cuuint32_t>(128 / element_bytes);
  const cuuint64_t line_stride =
      (transposed ? matrices.input_stride : matrices.output_stride) * element_bytes;

  // The expert is a dimension of its own, so that a box is clipped at the edges of its matrix.
  const std::array<cuuint64_t, 3> sizes = {transposed ? rows : depth, transposed ? depth : rows,
                                           static_cast<cuuint64_t>(gemm.experts)};
  const std::array<cuuint64_t, 2> strides = {
      line_stride, gemm.experts == 1 ? line_stride : matrices.expert_stride * element_bytes};
  const std::array<cuuint32_t, 3> box = {line_elements, transposed ? line_elements : half_rows, 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 3,
             const_cast<void*>(matrices.weight), sizes.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail<DeviceError>("CUDA failed while describing the weights to TMA: error {}", static_cast<int>(status));
  }
  return map;
}

}  // namespace moekit::cuda::sm90
