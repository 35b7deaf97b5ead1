#include "cuda/api.h"
#include "cuda/read_through.h"

namespace moekit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = kReadBlockBytes / (kThreads * sizeof(uint4));

__global__ void __launch_bounds__(kThreads) read_kernel(uint4* data) {
  uint4* mine = data + std::size_t{blockIdx.x} * (kThreads * kLoads) + threadIdx.x;
  uint4 values[kLoads];
#pragma unroll
  for (int load = 0; load < kLoads; ++load) values[load] = __ldcg(mine + load * kThreads);
  unsigned mixed = 0;
#pragma unroll
  for (const uint4& value : values) mixed ^= value.x ^ value.y ^ value.z ^ value.w;
  // All but never true, yet the loads cannot be dropped.
  if (mixed == 0x9E3779B9U) mine->x = mixed;
}

}  // namespace

void read_through(void* data, std::size_t bytes, void* stream) {
  const auto blocks = static_cast<unsigned>(bytes / kReadBlockBytes);
  read_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(static_cast<uint4*>(data));
  check(cudaGetLastError(), "launching the read of a buffer");
}

}  // namespace moekit::cuda
