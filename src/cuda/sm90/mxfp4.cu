#include "cuda/formats/fp4.cuh"
#include "cuda/sm90/expanding_math.cuh"
#include "cuda/sm90/kernel.cuh"

namespace moekit::cuda::sm90 {

void launch_mxfp4(const Launch& launch, DType io_type) {
  if (io_type == DType::fp16) return launch_tactic<ExpandingMath<Mxfp4<__half>>>(launch);
  launch_tactic<ExpandingMath<Mxfp4<__nv_bfloat16>>>(launch);
}

}  // namespace moekit::cuda::sm90
