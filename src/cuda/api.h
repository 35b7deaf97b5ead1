#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

// Helpers for code that calls the CUDA runtime.
namespace moekit::cuda {

// Throws DeviceError, naming `action`, unless `status` is success.
void check(cudaError_t status, std::string_view action);

// Makes a device current for its own lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  int previous_ = 0;
  bool switched_ = false;
};

}  // namespace moekit::cuda
