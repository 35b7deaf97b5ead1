#include "cuda/sm90/dense_math.cuh"
#include "cuda/sm90/kernel.cuh"

namespace moekit::cuda::sm90 {

void launch_bf16(const Launch& launch, bool transposed) {
  if (transposed) return launch_tactic<DenseMath<__nv_bfloat16, true>>(launch);
  launch_tactic<DenseMath<__nv_bfloat16, false>>(launch);
}

}  // namespace moekit::cuda::sm90
