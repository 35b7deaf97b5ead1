#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>

#include "cuda/api.h"

// The few calls that go to the driver, past the runtime.
namespace moekit::cuda {

// Found at run time, so that the library loads on machines with no driver.
template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "looking up the driver");
  return reinterpret_cast<Function>(function);
}

inline void check(CUresult status, std::string_view action) {
  if (status == CUDA_SUCCESS) return;
  // The runtime numbers its errors as the driver does.
  check(static_cast<cudaError_t>(status), action);
}

}  // namespace moekit::cuda
