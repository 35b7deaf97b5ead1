#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "moekit/device.h"

namespace moekit::bench {

struct Build {
  std::string version;
  std::string compiler;
  // The CUDA runtime's version, or empty in a build without it.
  std::string cuda;
};

struct Hardware {
  Device device;
  std::string name;
  // The best vector instructions of a CPU ("AVX3"), or a GPU's architecture ("sm90").
  std::string architecture;
  // CPU threads, or a GPU's multiprocessors.
  int units = 0;
  std::size_t memory_bytes = 0;
  // All the caches that could keep weights from one call to the next.
  std::size_t cache_bytes = 0;

  [[nodiscard]] std::string describe() const;
};

Build this_build();
// The CPU, then each GPU, usable or not.
std::vector<Device> all_devices();
Hardware hardware_of(Device device);

}  // namespace moekit::bench
