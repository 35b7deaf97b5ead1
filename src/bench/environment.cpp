#include "bench/environment.h"

#include <fmt/core.h>
#include <hwy/targets.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#include "plan/devices.h"

#if MOEKIT_WITH_CUDA
#include "cuda/api.h"
#include "cuda/runtime.h"
#endif

namespace moekit::bench {
namespace {

std::string first_line(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::size_t system_value(int name) { return std::max(sysconf(name), 0L); }

// Linux lists the caches of every socket and chiplet, but some virtual machines list none.
std::size_t cpu_cache_bytes() {
  const std::size_t cpus = system_value(_SC_NPROCESSORS_CONF);
  std::size_t listed = 0;
  std::set<std::string> seen;
  for (std::size_t cpu = 0; cpu < cpus; ++cpu) {
    for (const int index : {2, 3}) {
      const std::string folder = fmt::format("/sys/devices/system/cpu/cpu{}/cache/index{}/", cpu, index);
      if (seen.insert(fmt::format("{} {}", index, first_line(folder + "shared_cpu_list"))).second) {
        listed += std::strtoul(first_line(folder + "size").c_str(), nullptr, 10) << 10;
      }
    }
  }
  constexpr std::size_t kSmallestAssumed = 32 << 20;
  return std::max(listed > 0 ? listed : system_value(_SC_LEVEL3_CACHE_SIZE), kSmallestAssumed);
}

}  // namespace

std::string Hardware::describe() const {
  return fmt::format("{}: {} ({}), {} {}, {} GiB of memory, {} MiB of cache", device.name(), name,
                     architecture, units, device.kind == Device::Kind::cpu ? "threads" : "multiprocessors",
                     memory_bytes >> 30, cache_bytes >> 20);
}

Build this_build() {
#ifdef __clang__
  Build build{.version = MOEKIT_VERSION, .compiler = __VERSION__, .cuda = ""};
#else
  Build build{.version = MOEKIT_VERSION, .compiler = "GCC " __VERSION__, .cuda = ""};
#endif
#if MOEKIT_WITH_CUDA
  build.cuda = fmt::format("{}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
#endif
  return build;
}

std::vector<Device> all_devices() {
  std::vector<Device> devices = {Device::cpu()};
#if MOEKIT_WITH_CUDA
  for (int index = 0; index < cuda::device_count(); ++index) devices.push_back(Device::cuda(index));
#endif
  return devices;
}

Hardware hardware_of(Device device) {
#if MOEKIT_WITH_CUDA
  if (device.kind == Device::Kind::cuda) {
    const cuda::DeviceInfo& info = cuda::device_info(device.index);
    return {.device = device,
            .name = info.name,
            .architecture = fmt::format("sm{}", info.capability),
            .units = info.multiprocessors,
            .memory_bytes = info.memory_bytes,
            .cache_bytes = info.l2_bytes};
  }
#endif
  return {.device = device,
          .name = device_model(device),
          .architecture = hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()),
          .units = omp_get_max_threads(),
          .memory_bytes = system_value(_SC_PHYS_PAGES) * system_value(_SC_PAGESIZE),
          .cache_bytes = cpu_cache_bytes()};
}

}  // namespace moekit::bench
