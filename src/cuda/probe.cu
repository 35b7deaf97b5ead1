#include <atomic>
#include <vector>

#include "cuda/api.h"
#include "cuda/launch.h"
#include "cuda/runtime.h"

namespace moekit::cuda {
namespace {

__global__ void probe_kernel() {}

}  // namespace

bool runs_sm90_code() {
  static std::vector<std::atomic<int>> versions(device_count());
  int index = 0;
  check(cudaGetDevice(&index), "finding the current GPU");
  if (versions[index] == 0) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, probe_kernel), "loading the kernels");
    versions[index] = attributes.ptxVersion;
  }
  return versions[index] == 90;
}

}  // namespace moekit::cuda
