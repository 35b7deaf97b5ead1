#include "cuda/decode/split/kernel.cuh"
#include "cuda/formats/fp4.cuh"
#include "cuda/formats/int4.cuh"

namespace moekit::cuda::decode::split {
namespace {

template <typename T>
void launch_format(const Arguments& arguments, void* stream) {
  const Format format = arguments.phases[0].gemm.format;
  if (format == Format::mxfp4) return launch<Mxfp4<T>, 12>(arguments, stream);
  if (format == Format::nvfp4) return launch<Nvfp4<T>, 12>(arguments, stream);
  launch<Int4<T>, 12>(arguments, stream);
}

}  // namespace

void launch_four_bits(const Arguments& arguments, void* stream) {
  if (arguments.phases[0].gemm.output_type == DType::fp16) return launch_format<__half>(arguments, stream);
  launch_format<__nv_bfloat16>(arguments, stream);
}

}  // namespace moekit::cuda::decode::split
