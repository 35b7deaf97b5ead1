// The general kernel: fp32 multiply-adds on elements of any type, fetched one by one through their strides.

#include "cuda/simt/gemm.h"

#include "cuda/epilogue.cuh"
#include "cuda/launch.h"
#include "cuda/simt/weight_at.cuh"

namespace moekit::cuda::simt {
namespace {

constexpr int kHalfRows = 64;
constexpr int kDepth = 32;
constexpr int kThreads = 256;
// A thread sums kSide tokens by kSide rows of each half.
constexpr int kSide = 4;
constexpr int kStride = 64 + kSide;
using Sheet = float[kDepth][kStride];
using Side = Packed<float, kSide>;

// Neighbouring threads walk the dimension whose elements are closer together.
template <bool kQuantized>
__device__ void load_weights(Sheet& sheet, const Gemm& gemm, const Matrices& matrices, int expert,
                             int first_output, int first_input) {
  const bool along_inputs = matrices.input_stride <= matrices.output_stride;
#pragma unroll(kQuantized ? 1 : 4)
  for (int i = threadIdx.x; i < kDepth * kHalfRows; i += kThreads) {
    const int k = along_inputs ? i % kDepth : i / kHalfRows;
    const int row = along_inputs ? i / kDepth : i % kHalfRows;
    const bool present = first_output + row < gemm.width && first_input + k < gemm.depth;
    sheet[k][row] = present ? weight_at<kQuantized>({gemm.format, gemm.depth}, matrices, expert,
                                                    first_output + row, first_input + k)
                            : 0;
  }
}

__device__ void load_tokens(Sheet& sheet, const Gemm& gemm, const int* input_rows, int rows,
                            int first_input) {
#pragma unroll 4
  for (int i = threadIdx.x; i < kDepth * kTileRows; i += kThreads) {
    const int k = i % kDepth;
    const int row = i / kDepth;
    const bool present = row < rows && first_input + k < gemm.depth;
    sheet[k][row] = present ? load_float(gemm.input, gemm.input_type,
                                         input_rows[row] * gemm.input_stride + first_input + k)
                            : 0;
    if (present && gemm.input_scales != nullptr)
      sheet[k][row] *= *gemm.input_scale(input_rows[row], first_input);
  }
}

template <bool kQuantized>
__global__ void __launch_bounds__(kThreads) gemm_kernel(const __grid_constant__ BlockGemm work) {
  __shared__ alignas(Side) Sheet weights[2];
  __shared__ alignas(Side) Sheet tokens;
  __shared__ int input_rows[kTileRows];
  const Gemm& gemm = work.gemm;
  wait_for_previous_kernel();
  const BlockTile tile = find_block_tile(work, work.tiles, blockIdx.x, 2 * kHalfRows, kTileRows);
  if (tile.tokens.rows == 0) return;
  const TileRows rows{work.slots, work.tiles.slots, tile.tokens};
  if (threadIdx.x < tile.tokens.rows) input_rows[threadIdx.x] = rows.input_row(gemm, threadIdx.x);

  const bool gated = gemm.activation.gated();
  const int first_output = tile.weight_tile * gemm.outputs_per_tile(2 * kHalfRows);
  const int own_row = threadIdx.x % (kHalfRows / kSide) * kSide;
  const int own_token = threadIdx.x / (kHalfRows / kSide) * kSide;
  float sums[kSide][2][kSide] = {};
  for (int first_input = 0; first_input < gemm.depth; first_input += kDepth) {
    __syncthreads();
    load_weights<kQuantized>(weights[0], gemm, gated ? gemm.gate : gemm.up, tile.tokens.expert, first_output,
                             first_input);
    load_weights<kQuantized>(weights[1], gemm, gemm.up, tile.tokens.expert,
                             first_output + (gated ? 0 : kHalfRows), first_input);
    load_tokens(tokens, gemm, input_rows, tile.tokens.rows, first_input);
    __syncthreads();
    if (own_token >= tile.tokens.rows) continue;
    // Summing in two levels keeps the error of a long row near that of a short one.
    float partial[kSide][2][kSide] = {};
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      const Side x = *reinterpret_cast<const Side*>(&tokens[k][own_token]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Side w = *reinterpret_cast<const Side*>(&weights[half][k][own_row]);
#pragma unroll
        for (int i = 0; i < kSide * kSide; ++i) {
          partial[i / kSide][half][i % kSide] += x.values[i / kSide] * w.values[i % kSide];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kSide * kSide; ++i) {
      sums[i / (2 * kSide)][i / kSide % 2][i % kSide] += partial[i / (2 * kSide)][i / kSide % 2][i % kSide];
    }
  }

  // One rolled loop finishes every sum, so that the activations are compiled once.
  float results[kSide][2][kSide];
  memcpy(results, sums, sizeof(sums));
#pragma unroll 1
  for (int i = 0; i < 2 * kSide * kSide; ++i) {
    const int token = i / (2 * kSide);
    const int half = i / kSide % 2;
    const int output = first_output + (gated ? 0 : half * kHalfRows) + own_row + i % kSide;
    if (own_token + token >= tile.tokens.rows || output >= gemm.width || (gated && half == 0)) continue;
    float gate[] = {results[token][0][i % kSide]};
    float up[] = {results[token][half][i % kSide]};
    finish_sums(gemm, rows, own_token + token, output, gate, up);
    store_one(gemm, rows.output_row(gemm, own_token + token), output, up[0]);
  }
}

}  // namespace

void multiply(const BlockGemm& work, void* stream) {
  launch_chained(is_quantized(work.gemm.format) ? gemm_kernel<true> : gemm_kernel<false>,
                 {block_count(work, 2 * kHalfRows, kTileRows), kThreads}, work, stream);
}

}  // namespace moekit::cuda::simt
