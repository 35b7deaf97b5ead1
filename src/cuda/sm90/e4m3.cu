#include "cuda/formats/e4m3.cuh"
#include "cuda/sm90/expanding_math.cuh"
#include "cuda/sm90/kernel.cuh"

namespace moekit::cuda::sm90 {
namespace {

// Also true of a GEMM that the launch leaves out.
bool has_exponent_rows(const Gemm& gemm) {
  return gemm.width == 0 || (gemm.format == Format::mxfp8 && gemm.up.scales.column_stride == 1 &&
                             gemm.matrices_of_half(0).scales.column_stride == 1);
}

}  // namespace

void launch_e4m3(const Launch& launch, DType io_type) {
  if (io_type == DType::fp16) return launch_tactic<ExpandingMath<E4m3<__half>>>(launch);
  if (std::ranges::all_of(launch.arguments.gemms, has_exponent_rows))
    return launch_tactic<ExpandingMath<FoldedMxfp8>>(launch);
  launch_tactic<ExpandingMath<E4m3<__nv_bfloat16>>>(launch);
}

}  // namespace moekit::cuda::sm90
