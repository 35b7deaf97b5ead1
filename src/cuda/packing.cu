#include "cuda/packing.h"

#include <cuda_fp8.h>

#include "cuda/api.h"
#include "cuda/counters.h"
#include "cuda/packed_layout.h"
#include "moekit/error.h"

namespace moekit::cuda {
namespace {

constexpr int kRecordWords = kRecordValueBytes / 4;
constexpr unsigned kLargestMxfp4Scale = 254 - kMxfp4ExponentOffset;

struct PackArguments {
  Format format;
  TensorView values;
  TensorView scales;
  MutableTensorView packed;
  int inputs;
  unsigned* bad_scales;
};

__device__ unsigned byte_at(const TensorView& tensor, int expert, int row, int column) {
  return static_cast<const std::uint8_t*>(
      tensor.data)[expert * tensor.strides[0] + row * tensor.strides[1] + column * tensor.strides[2]];
}

// The stored form of a scale, and what it does to the codes of its block.
struct PackedScale {
  unsigned byte = 0;
  unsigned keep = 0xF;
  unsigned flip = 0;
};

__device__ PackedScale pack_scale(const PackArguments& arguments, int expert, int row, int input) {
  if (arguments.format == Format::mxfp4) {
    const unsigned scale = byte_at(arguments.scales, expert, row, input / 32);
    if (scale > kLargestMxfp4Scale) *arguments.bad_scales = 1;
    return {.byte = scale + kMxfp4ExponentOffset};
  }
  const unsigned code = byte_at(arguments.scales, expert, row, input / 16);
  const float scale = __half2float(__nv_cvt_fp8_to_halfraw(code & 0x7F, __NV_E4M3));
  if (isnan(scale)) *arguments.bad_scales = 1;
  if (scale == 0) return {.keep = 0};
  return {.byte = (__float_as_uint(scale) >> 20) - (127 - kNvfp4Bias) * 8, .flip = code >> 7 << 3};
}

// A block makes one record, a thread for each word.
__global__ void __launch_bounds__(kRecordWords) pack_kernel(const __grid_constant__ PackArguments arguments) {
  const Format format = arguments.format;
  const int expert = blockIdx.y;
  const int records_per_row = ceil_div(arguments.inputs, kRecordDepth);
  const int lane = threadIdx.x / 4 % 32;
  const int first_row = blockIdx.x / records_per_row * kRecordRows + threadIdx.x / 128 * 16 + lane / 4;
  const int first_input = blockIdx.x % records_per_row * kRecordDepth + threadIdx.x % 4 * 16 + lane % 4 * 2;
  auto* const matrix =
      static_cast<std::uint8_t*>(arguments.packed.data) + expert * arguments.packed.strides[0];
  const int scale_depth = format == Format::mxfp4 ? 32 : 16;

  std::uint32_t word = 0;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int row = first_row + pair % 2 * 8;
    const int input = first_input + pair / 2 * 8;
    const bool present = row < arguments.values.shape[1] && input < arguments.inputs;
    PackedScale scale;
    if (format != Format::int4) {
      if (present) scale = pack_scale(arguments, expert, row, input);
      if (input % scale_depth == 0)
        matrix[PackedPlace(format, arguments.inputs, row, input).scale_offset] = scale.byte;
    }
    const unsigned codes = present ? byte_at(arguments.values, expert, row, input / 2) : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned code =
          input + i / 4 < arguments.inputs ? (codes >> i / 4 * 4 & scale.keep) ^ scale.flip : 0;
      word |= (code >> i % 4 & 1) << packed_bit(format, pair, i / 4, i % 4);
    }
  }
  *reinterpret_cast<std::uint32_t*>(
      matrix + PackedPlace(format, arguments.inputs, first_row, first_input).word_offset) = word;
}

}  // namespace

std::int64_t packed_bytes(Format format, std::int64_t outputs, std::int64_t inputs) {
  return ceil_div(outputs, kRecordRows) * ceil_div(inputs, kRecordDepth) * record_bytes(format);
}

void pack(int device_index, Format format, const Projection& plain, std::int64_t inputs,
          const MutableTensorView& packed, void* stream) {
  const DeviceGuard guard(device_index);
  const Counters bad_scales(device_index, 1);
  auto* const queue = static_cast<cudaStream_t>(stream);
  const dim3 grid(packed_bytes(format, plain.weight.shape[1], inputs) / record_bytes(format),
                  plain.weight.shape[0]);
  pack_kernel<<<grid, kRecordWords, 0, queue>>>(
      {format, plain.weight, plain.scales, packed, static_cast<int>(inputs), bad_scales.data()});
  check(cudaGetLastError(), "packing weights");
  unsigned bad = 0;
  check(cudaMemcpyAsync(&bad, bad_scales.data(), sizeof(bad), cudaMemcpyDeviceToHost, queue),
        "packing weights");
  check(cudaStreamSynchronize(queue), "packing weights");
  if (bad == 0) return;
  throw InvalidInput(format == Format::mxfp4
                         ? "an mxfp4 scale is NaN or above 2^49, the most that GPU kernels take"
                         : "an nvfp4 scale is NaN");
}

}  // namespace moekit::cuda
