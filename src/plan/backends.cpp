#include "plan/backends.h"

#include "cpu/backend.h"

namespace moekit {

std::vector<const Backend*> backends_for(Device::Kind kind) {
  if (kind == Device::Kind::cpu) return {&cpu::backend()};
  return {};
}

}  // namespace moekit
