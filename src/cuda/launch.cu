#include "cuda/launch.h"

#include <array>
#include <atomic>
#include <limits>
#include <vector>

#include "cuda/api.h"
#include "cuda/runtime.h"
#include "moekit/error.h"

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

void launch_chained(const void* kernel, const LaunchShape& shape, const void* arguments, void* stream) {
  if (shape.blocks > std::numeric_limits<std::int32_t>::max()) {
    throw Unsupported("a kernel would need more than 2^31 blocks; use a smaller chunk_tokens");
  }
  constexpr std::size_t kDefaultSharedLimit = 48 * 1024;
  if (shape.shared_bytes > kDefaultSharedLimit) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shape.shared_bytes)),
          "reserving shared memory");
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  auto& [overlap, cluster] = attributes;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // The compute_80 code cannot wait for its predecessor, so it must not start early.
  const unsigned used = (runs_sm90_code() ? 1 : 0) + (shape.cluster > 1 ? 1 : 0);
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(shape.blocks)),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = used};
  void* pointers[] = {const_cast<void*>(arguments)};
  check(cudaLaunchKernelExC(&config, kernel, pointers), "launching a kernel");
}

}  // namespace moekit::cuda
