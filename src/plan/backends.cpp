#include "plan/backends.h"

#include "cpu/backend.h"
#include "cuda/backends.h"

namespace moekit {

std::vector<const Backend*> backends_for(Device::Kind kind) {
  if (kind == Device::Kind::cpu) return {&cpu::backend()};
#if MOEKIT_WITH_CUDA
  return {&cuda::decode_backend(), &cuda::sm90_backend(), &cuda::sm80_backend(), &cuda::simt_backend()};
#else
  return {};
#endif
}

}  // namespace moekit
