#include "plan/dense.h"

#include "cpu/linear.h"
#include "cpu/rms_norm.h"

#include "cuda/rms_norm.h"
#include "layer/fail.h"

#if __has_include("cuda/linear.h")
#include "cuda/linear.h"
#endif

namespace moekit {

void linear([[maybe_unused]] Device device, const LinearTensors& tensors, const Execution& execution) {
  if (tensors.x.shape[0] == 0) return;
#if MOEKIT_WITH_CUDA && __has_include("cuda/linear.h")
  if (device.kind == Device::Kind::cuda) return cuda::linear(device.index, tensors, execution);
#endif
  if (device.kind == Device::Kind::cuda) fail<Unsupported>("this build has no dense CUDA kernel");
  cpu::linear(tensors, execution);
}

void rms_norm([[maybe_unused]] Device device, const RmsNorm& norm, const Execution& execution) {
  if (norm.x.shape[0] == 0) return;
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::rms_norm(device.index, norm, execution);
#endif
  cpu::rms_norm(norm, execution);
}

}  // namespace moekit
