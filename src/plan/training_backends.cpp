#include "plan/training_backends.h"

#include "cpu/training.h"
#include "cuda/training/backend.h"

namespace moekit {

const TrainingBackend* training_backend_for(Device::Kind kind) {
  if (kind == Device::Kind::cpu) return &cpu::training_backend();
#if MOEKIT_WITH_CUDA
  return &cuda::training_backend();
#else
  return nullptr;
#endif
}

}  // namespace moekit
