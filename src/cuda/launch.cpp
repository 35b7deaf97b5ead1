#include "cuda/launch.h"

#include <array>
#include <limits>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/driver.h"
#include "moekit/error.h"

namespace moekit::cuda {
namespace {

struct Loaded {
  // Launching by the driver's handle saves the host half a microsecond.
  CUfunction function = nullptr;
  // The compute_80 code cannot wait for its predecessor, so it must not start early.
  bool starts_early = false;
  // 48 KB need no reservation, but static shared memory counts too.
  std::size_t shared_limit = std::size_t{40} * 1024;
};

// A kernel in the current context, with that much shared memory reserved.
Loaded loaded_kernel(const void* kernel, std::size_t shared_bytes) {
  static const auto find_context = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  static std::mutex mutex;
  // A context's id is never used again, so no entry goes stale.
  static std::map<std::pair<unsigned long long, const void*>, Loaded> kernels;

  unsigned long long context = 0;
  check(find_context(nullptr, &context), "finding the current context");
  const std::scoped_lock lock(mutex);
  Loaded& loaded = kernels[{context, kernel}];
  if (loaded.function == nullptr) {
    loaded.starts_early = runs_sm90_code();
    check(cudaGetFuncBySymbol(&loaded.function, kernel), "loading a kernel");
  }
  if (shared_bytes > loaded.shared_limit) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "reserving shared memory");
    loaded.shared_limit = shared_bytes;
  }
  return loaded;
}

}  // namespace

void launch_chained(const void* kernel, const LaunchShape& shape, const void* arguments, void* stream) {
  if (shape.blocks > std::numeric_limits<std::int32_t>::max()) {
    throw Unsupported("a kernel would need more than 2^31 blocks; use a smaller chunk_tokens");
  }
  static const auto launch = driver_function<PFN_cuLaunchKernelEx_v11060>("cuLaunchKernelEx");
  std::array<CUlaunchAttribute, 2> attributes{};
  auto& [overlap, cluster] = attributes;
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const Loaded loaded = loaded_kernel(kernel, shape.shared_bytes);
  const unsigned used = (loaded.starts_early ? 1 : 0) + (shape.cluster > 1 ? 1 : 0);
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = attributes.data(),
                              .numAttrs = used};
  void* pointer = const_cast<void*>(arguments);
  check(launch(&config, loaded.function, &pointer, nullptr), "launching a kernel");
}

}  // namespace moekit::cuda
