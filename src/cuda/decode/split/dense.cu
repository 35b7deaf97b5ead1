#include "cuda/decode/dense_codec.cuh"
#include "cuda/decode/split/kernel.cuh"

namespace moekit::cuda::decode::split {

void launch_dense(const Arguments& arguments, void* stream) {
  if (arguments.phases[0].gemm.format == Format::fp16) return launch<Dense<__half>, 8>(arguments, stream);
  launch<Dense<__nv_bfloat16>, 8>(arguments, stream);
}

}  // namespace moekit::cuda::decode::split
