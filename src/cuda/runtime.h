#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "layer/memory.h"

// What the rest of the library needs to know of GPUs, with no CUDA type in it.
namespace moekit::cuda {

struct DeviceInfo {
  std::string name;
  // As 90 for an H100.
  int capability = 0;
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  std::size_t l2_bytes = 0;
};

// 0 if there is no driver.
int device_count();
std::optional<std::string> why_unavailable(int index);
const DeviceInfo& device_info(int index);
const Memory& memory();

}  // namespace moekit::cuda
