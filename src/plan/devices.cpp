#include "plan/devices.h"

#include <charconv>

#include "cpu/memory.h"
#include "cuda/runtime.h"
#include "layer/fail.h"

namespace moekit {

Device Device::parse(std::string_view text) {
  if (text == "cpu") return cpu();
  if (text == "cuda") return cuda();
  constexpr std::string_view kPrefix = "cuda:";
  if (text.starts_with(kPrefix)) {
    int index = 0;
    const auto [end, error] = std::from_chars(text.begin() + kPrefix.size(), text.end(), index);
    if (error == std::errc{} && end == text.end() && index >= 0) return cuda(index);
  }
  fail("a device is cpu, cuda or cuda:N, got '{}'", text);
}

Device Device::best() { return why_unavailable(cuda()) ? cpu() : cuda(); }

std::string Device::name() const { return kind == Kind::cpu ? "cpu" : fmt::format("cuda:{}", index); }

std::optional<std::string> why_unavailable(Device device) {
  if (device.kind == Device::Kind::cpu) return std::nullopt;
#if MOEKIT_WITH_CUDA
  return cuda::why_unavailable(device.index);
#else
  return "moekit was built without CUDA";
#endif
}

void require_available(Device device) {
  if (const auto reason = why_unavailable(device)) {
    fail<Unsupported>("cannot use {}: {}", device.name(), *reason);
  }
}

const Memory& memory_of(Device device) {
  require_available(device);
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::memory();
#endif
  return cpu::memory();
}

}  // namespace moekit
