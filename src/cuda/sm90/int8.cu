#include "cuda/formats/int8.cuh"
#include "cuda/sm90/expanding_math.cuh"
#include "cuda/sm90/kernel.cuh"

namespace moekit::cuda::sm90 {

void launch_int8(const Launch& launch, DType io_type) {
  if (io_type == DType::fp16) return launch_tactic<ExpandingMath<Int8<__half>, false>>(launch);
  launch_tactic<ExpandingMath<Int8<__nv_bfloat16>, false>>(launch);
}

}  // namespace moekit::cuda::sm90
