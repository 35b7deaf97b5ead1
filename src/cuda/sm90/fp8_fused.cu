#include "cuda/sm90/fp8_fused_math.cuh"
#include "cuda/sm90/kernel.cuh"

namespace moekit::cuda::sm90 {

void launch_fp8_fused(const Launch& launch, DType io_type) {
  if (io_type == DType::fp16) return launch_tactic<Fp8FusedMath<__half>>(launch);
  launch_tactic<Fp8FusedMath<__nv_bfloat16>>(launch);
}

}  // namespace moekit::cuda::sm90
