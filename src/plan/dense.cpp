#include "plan/dense.h"

#include "cpu/linear.h"
#include "cpu/rms_norm.h"
#include "cuda/linear.h"
#include "cuda/rms_norm.h"

namespace moekit {

void linear([[maybe_unused]] Device device, const LinearTensors& tensors, const Execution& execution) {
  if (tensors.x.shape[0] == 0) return;
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::linear(device.index, tensors, execution);
#endif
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
