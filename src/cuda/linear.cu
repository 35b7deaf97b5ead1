// Dense products for routers and latent projections: a grouped GEMM of one expert or, where that would
// leave most of the GPU idle, a block for each output.

#include "cuda/linear.h"

#include "cuda/api.h"
#include "cuda/epilogue.cuh"
#include "cuda/launch.h"
#include "cuda/simt/gemm.h"
#include "cuda/sm80/gemm.h"
#include "moekit/error.h"

namespace moekit::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTokensPerBlock = 4;
// Up to this many blocks, a GEMM would have too few tiles. The general GEMM is slower still.
constexpr std::int64_t kMostDotBlocks = 2048;

__global__ void __launch_bounds__(kThreads) dot_kernel(const __grid_constant__ BlockGemm work) {
  __shared__ float warp_sums[kTokensPerBlock][kThreads / kWarpSize];
  const Gemm& gemm = work.gemm;
  const Matrices& matrix = gemm.up;
  const int output = blockIdx.x % gemm.width;
  const int first_token = blockIdx.x / gemm.width * kTokensPerBlock;
  const int tokens = min(kTokensPerBlock, work.dense_rows - first_token);
  wait_for_previous_kernel();

  float sums[kTokensPerBlock] = {};
#pragma unroll 4
  for (int input = threadIdx.x; input < gemm.depth; input += kThreads) {
    const float weight = load_float(matrix.weight, matrix.weight_type,
                                    output * matrix.output_stride + input * matrix.input_stride);
#pragma unroll
    for (int i = 0; i < kTokensPerBlock; ++i) {
      if (i < tokens) {
        sums[i] +=
            weight * load_float(gemm.input, gemm.input_type, (first_token + i) * gemm.input_stride + input);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kTokensPerBlock; ++i) {
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], distance);
    }
    if (threadIdx.x % kWarpSize == 0) warp_sums[i][threadIdx.x / kWarpSize] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x >= tokens) return;
  float sum = 0;
  for (const float part : warp_sums[threadIdx.x]) sum += part;
  if (matrix.bias != nullptr) sum += read_bias(matrix, 0, output);
  store_one(gemm, first_token + threadIdx.x, output, sum);
}

TensorView as_one_expert(const TensorView& tensor) {
  if (!tensor.given()) return tensor;
  if (tensor.rank == 1) return {tensor.data, tensor.dtype, {1, tensor.shape[0]}, {0, tensor.strides[0]}};
  return {tensor.data,
          tensor.dtype,
          {1, tensor.shape[0], tensor.shape[1]},
          {0, tensor.strides[0], tensor.strides[1]}};
}

}  // namespace

void linear(int device_index, const LinearTensors& tensors, const Execution& execution) {
  if (tensors.y.elements() == 0) return;
  const DeviceGuard guard(device_index);
  const Projection projection{as_one_expert(tensors.weight), as_one_expert(tensors.bias)};
  const BlockGemm work{.gemm = {.up = Matrices::of(projection),
                                .layout = layout_of({}, projection),
                                .depth = static_cast<int>(tensors.x.shape[1]),
                                .width = static_cast<int>(tensors.y.shape[1]),
                                .input = tensors.x.data,
                                .input_stride = tensors.x.strides[0],
                                .input_type = tensors.x.dtype,
                                .output = tensors.y.data,
                                .output_stride = tensors.y.strides[0],
                                .output_type = tensors.y.dtype,
                                .addend = tensors.addend.given() ? tensors.addend.data : nullptr,
                                .addend_stride = tensors.addend.strides[0]},
                       .dense_rows = static_cast<int>(tensors.x.shape[0])};
  const Gemm& gemm = work.gemm;
  const std::int64_t dot_blocks = std::int64_t{gemm.width} * ceil_div(work.dense_rows, kTokensPerBlock);
  const auto fit = [&](const TensorView& x, const TensorView& y) {
    return gemm.input_type != DType::fp32 && tensors.weight.dtype == gemm.input_type &&
           gemm.layout != WeightLayout::irregular && has_aligned_rows(x) && has_aligned_rows(y);
  };
  const bool fits_tensor_cores = fit(tensors.x, tensors.y);
  if (tensors.batch_invariant && !fits_tensor_cores &&
      fit({nullptr, gemm.input_type, {1, gemm.depth}}, {nullptr, gemm.output_type, {1, gemm.width}})) {
    throw Unsupported("batch_invariant needs rows of tokens that are aligned to 16 bytes");
  }
  const bool few_tiles = dot_blocks <= kMostDotBlocks * (fits_tensor_cores ? 1 : 8);
  if ((few_tiles && !tensors.batch_invariant) || gemm.width == 1) {
    launch_chained(dot_kernel, {dot_blocks, kThreads}, work, execution.stream);
  } else if (fits_tensor_cores) {
    sm80::multiply_dense(sm80::tactic_for(work.dense_rows), work, execution.stream);
  } else {
    simt::multiply(work, execution.stream);
  }
}

}  // namespace moekit::cuda
