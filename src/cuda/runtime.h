#pragma once

#include <cstddef>
#include <cstdint>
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
// Tells apart the graph captures of a process. Nothing unless `stream` is being captured.
std::optional<std::uint64_t> capture_id(int index, void* stream);

}  // namespace moekit::cuda
