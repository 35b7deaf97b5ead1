#include "cuda/api.h"
#include "cuda/element.cuh"
#include "cuda/rms_norm.h"

namespace moekit::cuda {
namespace {

constexpr int kThreads = 512;

// A block takes a row. Each thread writes only the columns that it read, so y may be x.
__global__ void __launch_bounds__(kThreads) normalize_rows(const __grid_constant__ RmsNorm norm) {
  const std::int64_t token = blockIdx.x;
  const std::int64_t width = norm.x.shape[1];
  const auto input = [&](std::int64_t column) {
    return load_float(norm.x.data, norm.x.dtype, token * norm.x.strides[0] + column);
  };

  float squares = 0;
  for (std::int64_t column = threadIdx.x; column < width; column += kThreads) {
    const float value = input(column);
    squares += value * value;
  }
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(kWholeWarp, squares, distance);
  }
  __shared__ float warp_squares[kThreads / kWarpSize];
  if (threadIdx.x % kWarpSize == 0) warp_squares[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  squares = 0;
  for (const float part : warp_squares) squares += part;

  const float factor = norm.scale / sqrtf(squares / static_cast<float>(width) + norm.epsilon);
  for (std::int64_t column = threadIdx.x; column < width; column += kThreads) {
    const float weight = load_float(norm.weight.data, norm.weight.dtype, column * norm.weight.strides[0]);
    store_float(norm.y.data, norm.y.dtype, token * norm.y.strides[0] + column,
                input(column) * factor * weight);
  }
}

}  // namespace

void rms_norm(int device_index, const RmsNorm& norm, const Execution& execution) {
  const DeviceGuard guard(device_index);
  normalize_rows<<<static_cast<unsigned>(norm.x.shape[0]), kThreads, 0,
                   static_cast<cudaStream_t>(execution.stream)>>>(norm);
  check(cudaGetLastError(), "launching the RMS norm kernel");
}

}  // namespace moekit::cuda
