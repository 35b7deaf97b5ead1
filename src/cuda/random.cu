#include <algorithm>

#include "cuda/api.h"
#include "cuda/random.h"
#include "layer/integer.h"

namespace moekit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr std::int64_t kMaxBlocks = 4096;

template <typename Element>
__global__ void fill_kernel(const noise::PaletteFill fill, const Element* __restrict__ palette) {
  const std::int64_t first = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (std::int64_t run = blockIdx.y; run < fill.runs(); run += gridDim.y) {
    fill.write(palette, run, first, fill.words_per_run(), std::int64_t{gridDim.x} * kThreads);
  }
}

}  // namespace

void fill_from_palette(int index, const noise::PaletteFill& fill, const void* palette, int element_bytes) {
  const DeviceGuard guard(index);
  const std::int64_t along_run = std::min(ceil_div(fill.words_per_run(), kThreads), kMaxBlocks);
  const dim3 grid(static_cast<unsigned>(along_run),
                  static_cast<unsigned>(std::min(fill.runs(), kMaxBlocks / along_run)));
  if (element_bytes == 2) {
    fill_kernel<<<grid, kThreads>>>(fill, static_cast<const std::uint16_t*>(palette));
  } else {
    fill_kernel<<<grid, kThreads>>>(fill, static_cast<const std::uint32_t*>(palette));
  }
  check(cudaGetLastError(), "launching the random fill");
  check(cudaStreamSynchronize(nullptr), "filling a tensor with random values");
}

}  // namespace moekit::cuda
