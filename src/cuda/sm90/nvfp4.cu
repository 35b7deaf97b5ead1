#include "cuda/formats/fp4.cuh"
#include "cuda/sm90/expanding_math.cuh"
#include "cuda/sm90/kernel.cuh"

namespace moekit::cuda::sm90 {

void launch_nvfp4(const Launch& launch, DType io_type) {
  if (io_type == DType::fp16) return launch_tactic<ExpandingMath<Nvfp4<__half>, false>>(launch);
  launch_tactic<ExpandingMath<Nvfp4<__nv_bfloat16>, false>>(launch);
}

}  // namespace moekit::cuda::sm90
