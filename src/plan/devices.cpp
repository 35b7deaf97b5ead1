#include "plan/devices.h"

#include <charconv>
#include <fstream>

#include "cpu/memory.h"
#include "cuda/runtime.h"
#include "layer/fail.h"

namespace moekit {
namespace {

std::string cpu_model() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    line.erase(line.find_last_not_of(' ') + 1);
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) {
      return line.substr(line.find_first_not_of(' ', colon + 1));
    }
  }
  return "unnamed CPU";
}

}  // namespace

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

const std::string& device_model(Device device) {
  require_available(device);
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::device_info(device.index).name;
#endif
  static const std::string cpu = cpu_model();
  return cpu;
}

const Memory& memory_of(Device device) {
  require_available(device);
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) return cuda::memory();
#endif
  return cpu::memory();
}

}  // namespace moekit
